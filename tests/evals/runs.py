"""Run folders made without a daemon."""

import json

from rolloutd.evals.folder import Folder
from rolloutd.evals.plan import Plan, PlannedEnv, PlannedModel
from rolloutd.evals.rows import encode_row
from rolloutd.protocol.trace import NamedChat, Trace, TraceError


def plan_of(tasks=2, rollouts=2, grouped=False, **fields):
    fields.setdefault("model", PlannedModel("policy", "http://127.0.0.1:1/v1"))
    fields.setdefault("env", PlannedEnv("sums", grouped, {"code": "c", "tasks": "t", "options": "o"}))
    return Plan(num_tasks=tasks, rollouts_per_task=rollouts, **fields)


def good(task, rollout, reward=1.0, **fields):
    return encode_row(Trace(task_idx=task, reward=reward, **fields), rollout)


def seats(white):
    """The chats of a zero-sum game."""
    return {"white": NamedChat(reward=white), "black": NamedChat(reward=-white)}


def failed(task, rollout, cause="it broke", phase="model", code="error", **fields):
    return encode_row(Trace(task_idx=task, error=TraceError(phase, cause, code=code), **fields), rollout)


def folder_of(path, plan, lines):
    path.mkdir(exist_ok=True)
    folder = Folder(path)
    folder.write_plan(plan, None)
    with folder.results.open("wb") as file:
        file.writelines(lines)
    return folder


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def rows_of(folder):
    return [json.loads(line) for line in lines_of(folder / "results.jsonl")]


def slots_of(folder):
    return sorted((row["task_idx"], row["rollout"]) for row in rows_of(folder))


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
