"""Recorded stock requests against a real daemon. These need no verifiers."""

import asyncio
import threading

import pytest

from rolloutd.clients import Client, Model
from tests.daemon import Daemon, rolloutd, until
from tests.endpoint import ScriptedEndpoint
from tests.server.verifiers.dealer import dealer, recorded

ENV = """
import os, pathlib, time
from rolloutd.envs import Env, Task, reward

while pathlib.Path(__file__).with_suffix(".wait").exists():
    time.sleep(0.01)

class Word(Task):
    word: str

class Words(Env[Word]):
    def tasks(self):
        return [Word(prompt=f"Repeat: {word}", word=word) for word in ("amber", "birch", "cedar", "fatal")]

    async def rollout(self, task, r):
        if task.word == "fatal":
            os._exit(9)
        await r.chat().send(task.prompt)

    @reward
    def repeated(self, task, trace):
        return float(task.word in trace.completion)
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "words.py").write_text(ENV)
    return tmp_path / "words.py"


@pytest.fixture
def endpoint():
    async def reply(body):
        while not endpoint.flowing.is_set():
            await asyncio.sleep(0.01)
        return body["messages"][-1]["content"]

    with ScriptedEndpoint(reply) as endpoint:
        endpoint.flowing = threading.Event()
        endpoint.flowing.set()
        yield endpoint


def body(release, name, endpoint, **changes):
    request = recorded(release, name)[0][-1]
    return request | {"client": request["client"] | {"base_url": endpoint.url}} | changes


def serve(env, dialect, *flags):
    return Daemon(str(env), "--dialect", f"verifiers-{dialect}", "--workers", "1:1", *flags)


def test_0_2_and_native_clients_share_an_endpoint(env, endpoint):
    with serve(env, "0.2") as daemon, dealer(daemon.address) as stock, Client(daemon.address) as native:
        assert stock.ask(b"health", {}) == recorded("0.2.0", "health")[1][-1]
        assert stock.ask(b"info", {}) == recorded("0.2.0", "info")[1][-1] | {"num_tasks": 4}
        endpoint.flowing.clear()
        stock.send(b"run_group", body("0.2.0", "run_group", endpoint, n=5), request_id=b"\xff\0")
        until(lambda: [worker["slots"] for worker in daemon.status()["workers"]] == [5])
        endpoint.flowing.set()
        assert native.run_rollout(0, model=Model("m", endpoint.url)).reward == 1.0
        request_id, reply = stock.receive()
        assert (request_id, [trace["rewards"] for trace in reply["traces"]]) == (b"\xff\0", [{"repeated": 1.0}] * 5)

        fatal = stock.ask(b"run_group", body("0.2.0", "run_group", endpoint, task_idx=3))
        assert [(trace["rewards"], len(trace["errors"])) for trace in fatal["traces"]] == [({}, 1)] * 2


def test_0_4_takes_a_stock_tasks_fields_and_cancels(env, endpoint):
    with serve(env, "0.4") as daemon, dealer(daemon.address) as stock:
        run = body("0.4.0", "run_eval", endpoint)
        reply, theirs = stock.ask(b"run", run), recorded("0.4.0", "run_eval")[-1][-1]
        assert (reply["head"]["ok"], reply["head"]["task"]) == (True, theirs["head"]["task"] | {"type": "Task"})

        endpoint.flowing.clear()
        running = stock.send(b"run", run)
        until(lambda: endpoint.open)
        cancel = stock.send(b"cancel", {"request_id": running.decode()})
        answers = {frames[0]: frames[-1] for frames in (stock.receive(), stock.receive())}
        assert answers[running] == {"success": False, "error": "Cancelled: rollout aborted"}
        assert answers[cancel]["cancelled"] is True
        assert stock.ask(b"cancel", {"request_id": running.decode()})["cancelled"] is False
        until(lambda: not endpoint.open)

        for changes, words in [
            ({"task_data": {"rolloutd_task": 0, "prompt": "Another"}}, "has changed"),
            ({"task_data": {"rolloutd_task": 4}}, "no task 4"),
            ({"task_data": {"prompt": "No word"}}, "'word'"),
            ({"task_data": {"idx": 0, "prompt": "No word"}}, "`rolloutd-taskset`"),
            ({"task_data": None}, "task_data"),
            ({"client": {"type": "other"}}, "client"),
            ({"task_data": {"prompt": "a", "word": "fatal"}}, "worker"),
        ]:
            assert words in stock.ask(b"run", run | changes)["error"]


def test_a_full_queue_makes_stock_clients_wait_and_a_deadline_answers_them(env, endpoint, tmp_path):
    (tmp_path / "small.toml").write_text("slots = 2\nmax_slots = 2\nmax_queued = 2\n")
    with serve(env, "0.3", "-c", str(tmp_path / "small.toml")) as daemon, dealer(daemon.address) as stock:
        run = {"task_data": {"prompt": "a", "word": "a"}, "client": {"base_url": endpoint.url}, "model": "m"}
        endpoint.flowing.clear()
        sent = {stock.send(b"run", run) for _ in range(50)}
        until(lambda: daemon.status()["queued"] == 48)
        endpoint.flowing.set()
        assert {request_id for request_id, reply in (stock.receive() for _ in sent) if reply["episode"]["ok"]} == sent

    endpoint.flowing.clear()
    (tmp_path / "small.toml").write_text("timeout = 0.5\n")
    with serve(env, "0.3", "-c", str(tmp_path / "small.toml")) as daemon, dealer(daemon.address) as stock:
        assert "deadline" in str(stock.ask(b"run", run))


def test_health_is_silent_until_ready(env):
    env.with_suffix(".wait").touch()
    daemon = Daemon(str(env), "--dialect", "verifiers-0.4", wait=False)
    with daemon, dealer(daemon.address) as stock, Client(daemon.address) as native:
        stock.send(b"health", {})
        assert not native.health().ready
        assert not stock.socket.poll(200)
        env.with_suffix(".wait").unlink()
        native.wait_ready()
        assert stock.ask(b"health", {}) == {"success": True, "error": None}


def test_without_verifiers_the_start_says_what_to_install(tmp_path):
    done = rolloutd("serve", "verifiers:gsm8k", "--bind", f"ipc://{tmp_path}/socket")
    assert done.returncode != 0
    assert "verifiers is not installed" in done.stderr
    assert "--python" in done.stderr
