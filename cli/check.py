"""Load an environment, validate its tasks, run a few rollouts in this process, and audit its rewards."""

import argparse
import asyncio
from contextlib import aclosing
from pathlib import Path
from typing import Any

from ..envs.folder_env import FolderEnv
from ..envs.load.loaded import LoadedEnv
from ..envs.load.loading import load_env
from ..envs.run.local import local_runner
from ..envs.run.runner import Runner
from ..envs.testing import ScriptedModel
from ..evals.breaker import ADVICE
from ..evals.plan import PlannedModel
from ..evals.run import read_key
from ..evals.summary import ChatMeans
from ..inference.engine import TOY, Inference
from ..protocol.codec import EncodeError, pack
from ..protocol.errors import Refused, SetupError
from ..protocol.job import Job
from ..protocol.messages import ModelSpec, RunRequest
from ..protocol.trace import Message, Phase, Trace, TraceError
from ..protocol.wording import format_traceback
from ..server.config import Config
from ..system.http import LoopbackServer
from ..system.streams import conceal_prints
from .check_audit import AUDIT_SECONDS, Audit, Findings, print_findings
from .check_endpoint import add_token_arguments, check_endpoint, with_token_arguments
from .check_folders import FolderAudit
from .check_threads import DEBUG_NOTICE, is_being_debugged, warning_of_signals
from .conversation import SHOWN, WHOLE, labelled, message_lines
from .eval_flags import add_endpoint_arguments, add_sampling_arguments, check_model, count, given_sampling, seconds
from .eval_report import TOY_NOTICE, note, say
from .options import add_env_arguments, daemon_config

AUDIT_TIMEOUT = 900  # Seconds for a scripted rollout before its rewards. A remote sandbox can take minutes to start.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 clean, 1 a rollout failed or a reference reply fell short, 2 the environment did not load."
    )
    add = parser.add_argument
    add("environment", metavar="ENV", help="a built-in name, file.py or module:Class")
    add(
        "-n", "--num-tasks", metavar="TASKS", type=int, default=3, help="run the first TASKS (default: 3; 0 only loads)"
    )
    add("--task", metavar="INDEX", type=int, action="append", help="run this task instead; may be repeated")
    add("-r", "--rollouts-per-task", metavar="N", type=count, help="default: 1, or 2 with a group reward")
    add("--model", metavar="NAME", default=TOY, help="the model's name at the endpoint (default: toy)")
    add_endpoint_arguments(parser)
    add_token_arguments(parser)
    add_sampling_arguments(parser)
    add("--timeout", metavar="SECONDS", type=seconds, help="the limit for one task (default: none, for debuggers)")
    add(
        "--audit",
        metavar="TASKS",
        type=int,
        help=f"score the reference and an empty reply on the first TASKS (default: all that {AUDIT_SECONDS} s allow)",
    )
    add("--at-once", metavar="N", type=count, help="harbor: audit N tasks at once (default: one for each core)")
    add("--save-bad", metavar="FILE", type=Path, help="harbor: write the names of the tasks that do not score 1 and 0")
    add("--full", action="store_true", help="print long messages whole")
    add_env_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.num_tasks < 0:
        raise SetupError(f"-n needs 0 or more, not {args.num_tasks}")
    if (args.audit or 0) < 0:
        raise SetupError(f"--audit needs 0 or more, not {args.audit}")
    if args.environment.startswith("verifiers:"):
        raise SetupError(
            f"check runs rolloutd's own environments. Try: rolloutd eval {args.environment} -n 3 --model toy"
        )
    planned = PlannedModel(args.model, args.base_url, args.api_key_var)
    check_model(planned)
    args.sampling = given_sampling(args, {})
    model = ModelSpec(planned.name, planned.base_url, read_key(planned), dict(args.headers or ()))
    model = with_token_arguments(model, args)
    config = daemon_config(args, [args.environment])
    name, settings = next(iter(config.envs.items()))
    if settings.python:
        raise SetupError("check runs in this process. Run it from that interpreter: PYTHON -m rolloutd.cli check ENV")
    conceal_prints()
    try:
        loaded = load_env(name, settings, config.sandbox)
        _print_env(loaded)
        indexes = args.task or list(range(min(args.num_tasks, loaded.info.num_tasks)))
        if not indexes and args.num_tasks:
            raise SetupError(f"{name} has no tasks to run. Give it some with --tasks FILE, or only load it with -n 0.")
        folders = None
        if isinstance(loaded.env, FolderEnv):
            folders = FolderAudit(loaded, loaded.env, args.timeout, args.at_once)
        elif args.at_once or args.save_bad:
            raise SetupError(f"--at-once and --save-bad are for harbor, not for {name}")
        with warning_of_signals():
            traces, findings = asyncio.run(_check(loaded, config, indexes, model, args, folders))
    except SetupError:
        raise
    except Refused as error:
        raise SetupError(str(error)) from None
    except (Exception, SystemExit) as error:
        note(format_traceback(error))
        raise SetupError(f"{name} raised the error above while it was loaded or set up") from None
    rewards = [trace.reward for trace in traces if trace.reward is not None]
    if traces:
        mean = f", mean reward {sum(rewards) / len(rewards):.3g}" if rewards else ""
        say(f"\n{len(rewards)} scored, {len(traces) - len(rewards)} failed{mean}.")
        if of_chats := _means_of_chats(traces):
            say(f"Mean reward by chat: {_pairs(of_chats, '.3g')}.")
        if planned.is_toy:
            say(TOY_NOTICE)
    print_findings(findings, loaded.info.num_tasks)
    has_bad_tasks = folders is not None and folders.report(args.save_bad, 2**40 if args.full else SHOWN // 2)
    unusable = check_endpoint(config.model, model, args) or has_bad_tasks
    return int(unusable or len(rewards) < len(traces) or bool(findings.bad_references or findings.empty_fails))


async def _check(
    loaded: LoadedEnv,
    config: Config,
    indexes: list[int],
    model: ModelSpec,
    args: argparse.Namespace,
    folders: FolderAudit | None,
) -> tuple[list[Trace], Findings]:
    if debug := is_being_debugged(loaded):
        note(DEBUG_NOTICE)
    if args.audit is None:
        audited = args.task or range(loaded.info.num_tasks if indexes else 0)
    else:
        audited = (args.task or range(loaded.info.num_tasks))[: args.audit]
    scripted = ScriptedModel([])
    async with aclosing(LoopbackServer(scripted.answer)) as server:
        url, settings = await server.url(), config.model
        if settings.allowed_urls is not None:
            settings = settings.model_copy(update={"allowed_urls": [*settings.allowed_urls, url]})
        async with local_runner(loaded, Inference(settings), config.sandbox, debug=debug) as runner:
            traces = await _run_tasks(loaded, runner, indexes, model, args)
            if not audited or any(map(_left_debugger, traces)):
                return traces, Findings()
            if folders:
                await folders.run(runner, audited)
                return traces, Findings()
            audit = Audit(loaded, runner, scripted, url, args.timeout or AUDIT_TIMEOUT + loaded.reward_timeout)
            return traces, await audit.run(audited, None if args.audit or args.task else AUDIT_SECONDS)


async def _run_tasks(
    loaded: LoadedEnv, runner: Runner, indexes: list[int], model: ModelSpec, args: argparse.Namespace
) -> list[Trace]:
    n = args.rollouts_per_task or (2 if loaded.info.requires_group_scoring else 1)
    traces: list[Trace] = []
    for index in indexes:
        deadline = args.timeout and asyncio.get_running_loop().time() + args.timeout
        job = Job(f"check-{index}", RunRequest(model, args.sampling or {}), index, n, True, deadline)
        for member, trace in enumerate(await runner.run(job)):
            traces.append(trace)
            if _left_debugger(trace):
                return traces
            _check_encoding(trace)
            say(f"\n-- task {index}" + (f", rollout {member + 1} of {n}" if n > 1 else ""))
            _print_trace(trace, WHOLE if args.full else SHOWN)
    return traces


def _means_of_chats(traces: list[Trace]) -> dict[str, float]:
    of_chats = ChatMeans()
    for trace in traces:
        of_chats.add(trace.chats)
    return of_chats.values()


def _left_debugger(trace: Trace) -> bool:
    return trace.error is not None and "BdbQuit" in trace.error.cause


def _check_encoding(trace: Trace) -> None:
    try:
        pack(trace)
    except EncodeError as error:
        trace.fail(TraceError(Phase.ENCODING, f"a daemon could not send this trace: {error}"))


def _print_env(loaded: LoadedEnv) -> None:
    info = loaded.info
    say(f"{info.name}: {info.num_tasks} valid tasks, fingerprint {info.fingerprint}")
    rewards = [
        f"{scorer.name} ({'group, ' if scorer.kind == 'group_reward' else ''}weight {scorer.weight:g})"
        for scorer in loaded.scorers
        if scorer.kind != "metric"
    ]
    say(f"rewards: {', '.join(rewards) or 'none. Mark a method with @reward.'}")


def _print_trace(trace: Trace, limit: int) -> None:
    def show(label: str, text: str) -> None:
        say(labelled(label, text, limit))

    def show_all(messages: list[Message]) -> None:
        for line in message_lines(messages, limit):
            say(line)

    show_all(trace.messages)
    for number, branch in enumerate(trace.branches, 1):
        say(f"- side conversation {number}" + (f", after {branch.shared} shared messages" if branch.shared else ""))
        show_all(branch.messages)
    if trace.error:
        show("failed", f"in {trace.error.phase}: {trace.error.cause}")
        if advice := ADVICE.get(trace.error.code):
            show("", advice)
        if trace.error.traceback:
            say(trace.error.traceback.rstrip())
    else:
        show("reward", f"{trace.reward:g}" + (f"  ({_pairs(trace.rewards, 'g')})" if trace.rewards else ""))
    if of_chats := _means_of_chats([trace]):
        show("chats", _pairs(of_chats, "g"))
    if trace.metrics:
        show("metrics", _pairs(trace.metrics, "g"))
    if trace.info:
        show("info", _pairs(trace.info, ""))
    if trace.stop_condition not in ("completed", "error") or trace.truncated:
        show("stopped", trace.stop_condition + (", cut short" if trace.truncated else ""))


def _pairs(values: dict[str, Any], form: str) -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in values.items())
