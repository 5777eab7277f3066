import asyncio
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rolloutd.clients import AsyncClient, BadRequest, Cancelled, Client, Model
from tests.daemon import eventually, until
from tests.endpoint import ScriptedEndpoint
from tests.server.stage import TOY


def test_importing_the_client_loads_nothing_of_the_daemon():
    code = "import sys, rolloutd.clients; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[1] for name in loaded if name.startswith("rolloutd.")} == {"clients", "protocol", "system"}
    assert not {"pydantic", "aiohttp", "numpy", "structlog"} & set(loaded)


def test_the_blocking_client_serves_many_threads(daemon):
    with Client(daemon.address) as client, ThreadPoolExecutor(16) as threads:
        client.wait_ready()
        traces = threads.map(lambda n: client.run_rollout(np.int64(n % 3), model=TOY), range(200))
        assert [trace.task_idx for trace in traces] == [n % 3 for n in range(200)]
        assert [task["prompt"] for task in client.tasks(1)] == ["task 1", "task 2"]


async def test_the_blocking_client_works_inside_a_running_loop_as_in_a_notebook(daemon):
    with Client(daemon.address) as client:
        assert len(client.run_group(0, 3, model=TOY)) == 3


def test_an_async_client_outlives_each_asyncio_run(daemon):
    client = AsyncClient(daemon.address)
    assert [asyncio.run(client.info()).num_tasks for _ in range(2)] == [3, 3]
    asyncio.run(client.close())


def test_closing_ends_the_calls_of_other_threads(daemon, stage):
    with ThreadPoolExecutor(1) as threads:
        with Client(daemon.address) as client:
            call = threads.submit(client.run_rollout, stage.task(), model=TOY)
            until(stage.pids)
        assert isinstance(call.exception(60), Cancelled)
    until(lambda: daemon.status()["running"] == 0)


@pytest.mark.parametrize(
    ("task", "n", "options", "error", "words"),
    [
        ("What is 2 + 3?", 1, {}, BadRequest, "dict of fields"),
        (-1, 1, {}, BadRequest, "counted from 0"),
        (0, 0, {}, BadRequest, "from 1 to 4,096"),
        (0, 1, {"timeout": 0}, BadRequest, "above 0"),
        (0, 1, {"priority": 10**30}, BadRequest, "priority"),
        (0, 1, {"tags": ["x" * 9000]}, BadRequest, "too long"),
        (0, 1, {"sampling": {"x": object()}}, BadRequest, "type object"),
        (0, 1, {"temperature": 1}, TypeError, "go in sampling"),
        (0, 1, {"model": Model("gpt")}, BadRequest, "base_url"),
    ],
)
async def test_a_wrong_call_says_what_to_do(client, task, n, options, error, words):
    with pytest.raises(error, match=words):
        await client.run_group(task, n, **({"model": TOY} | options))


async def test_version_and_tags_come_back_and_the_version_salts_the_cache(client):
    with ScriptedEndpoint() as endpoint:
        model = Model("m", endpoint.url)
        trace = await client.run_rollout({"then": "chat"}, model=model, policy_version=7, tags=["a", "b"])
    assert (trace.policy_version, trace.tags, endpoint.requests[0]["cache_salt"]) == (7, ("a", "b"), "7")


async def test_cancel_by_tag_and_by_version_touches_only_this_clients_matches(daemon, client, stage):
    before = daemon.status()
    async with AsyncClient(daemon.address) as other:
        theirs = stage.start(other, options={"tags": ["eval"], "policy_version": 0})
        tagged = stage.start(client, 2, options={"tags": ["eval"]})
        versions = [stage.start(client, options={"policy_version": version}) for version in (1, 2, 3)]
        await stage.started(6)
        assert (await client.cancel(tag="eval"), await client.cancel(older_than=3)) == (1, 2)
        await eventually(lambda: daemon.status()["running"] == 2)
        stage.open()
        results = await asyncio.gather(theirs, tagged, *versions, return_exceptions=True)
    assert [isinstance(result, Cancelled) for result in results] == [False, True, True, True, False]
    after = daemon.status()
    assert (after["cancelled"] - before["cancelled"], after["failed"] - before["failed"]) == (4, 0)


async def test_stream_takes_tasks_lazily_and_leaving_it_cancels_the_rest(daemon, client, stage):
    taken = itertools.count()
    tasks = ({"prompt": "quick"} if next(taken) == 2 else stage.task() for _ in itertools.count())
    async for group in client.stream(tasks, n=4, max_slots=12, model=TOY):
        assert [trace.task["prompt"] for trace in group] == ["quick"] * 4
        await stage.started(12)  # The pool is full again while we hold the group.
        break
    assert next(taken) == 4
    await eventually(lambda: daemon.status()["running"] == 0)


async def test_stream_asks_for_the_version_each_time_and_skips_cancelled_groups(client, stage):
    versions, seen = itertools.count(), []
    async for group in client.stream(
        [stage.task(), 0, 1], n=2, max_slots=4, model=TOY, policy_version=versions.__next__
    ):
        seen.append(group[0].policy_version)
        await client.cancel(older_than=1)
    assert seen == [1, 2]


def test_the_blocking_stream_yields_all_and_cancels_on_leaving(daemon, stage):
    with Client(daemon.address) as client:
        assert sorted(group[0].task_idx for group in client.stream(range(3), n=2, model=TOY)) == [0, 1, 2]
        for _ in client.stream([stage.task(), 0], n=2, model=TOY):
            until(lambda: len(stage.pids()) == 2)
            break
        until(lambda: daemon.status()["running"] == 0)


async def test_a_trace_with_a_value_of_the_wrong_type_fails_alone(client):
    bad, good = await client.run_group({"then": "one mistyped"}, 2, model=TOY, tags=["t"])
    assert (bad.reward, bad.error.code, bad.env, bad.tags, bad.attempts) == (None, "unencodable", "puppet", ("t",), 1)
    assert "$.info" in bad.error.cause
    assert bad.id == good.id.removesuffix("1") + "0"
    assert (good.reward, good.info["text"]) == (1.0, "\ud800")


async def test_closing_the_client_ends_its_stream(daemon, stage):
    async with AsyncClient(daemon.address) as client:
        taking = asyncio.ensure_future(anext(client.stream(itertools.repeat(stage.task(), 9), 1, model=TOY)))
        await stage.started(9)
    with pytest.raises(Cancelled, match="closed"):
        await taking


def test_a_client_that_is_dropped_unclosed_gives_back_its_thread(daemon):
    before = set(threading.enumerate())
    assert Client(daemon.address).info().num_tasks == 3
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("wanted", [{"tag": ["eval"]}, {"older_than": 2.5}])
async def test_a_cancel_that_the_daemon_would_not_understand_raises(client, wanted):
    with pytest.raises(BadRequest, match="one string as tag"):
        await client.cancel(**wanted)
