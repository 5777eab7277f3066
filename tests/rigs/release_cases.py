"""What a trainer does, with the client of 0.1.0 or today's. The arguments: a case, an address, a key and a folder."""

import asyncio
import json
import sys
from importlib.metadata import version
from pathlib import Path

import rolloutd.clients
from rolloutd.clients import AsyncClient, BadRequest, Cancelled, Client, Model

SUMS = {"model": Model("toy"), "env": "sums"}
CONTEST = SUMS | {"env": "contest"}


async def origins(client, folder):
    served = (await client.run_rollout(0, **SUMS)).info
    mine = {"version": version("rolloutd"), "file": rolloutd.clients.__file__}
    print(json.dumps({"client": mine, "daemon": served}))


async def rollout(client, folder):
    trace = await client.run_rollout(1, tags=["step-1"], policy_version=7, **SUMS)
    assert (trace.error, trace.reward, trace.rewards) == (None, 1, {"answered": 1}), trace
    assert (trace.task_idx, trace.tags, trace.policy_version, trace.attempts) == (1, ("step-1",), 7, 1), trace
    assert [message["content"] for message in trace.messages] == ["What is 1 + 3?", trace.completion], trace
    assert (len(trace.turns), trace.stop_condition) == (1, "completed"), trace
    trace = await client.run_rollout({"prompt": "What is 4 + 4?"}, budgets={"max_turns": 1}, **SUMS)
    assert (trace.reward, trace.task) == (1, {"prompt": "What is 4 + 4?"}), trace


async def group(client, folder):
    for options, reward in ((SUMS, 1), (CONTEST, 1 + 4)):
        traces = await client.run_group(0, 4, **options)
        assert [trace.reward for trace in traces] == [reward] * 4, traces
        assert len({trace.id for trace in traces}) == 4, traces


async def stream(client, folder):
    groups = [group async for group in client.stream(range(4), n=2, max_slots=4, **SUMS)]
    with Client(client.address, key=sys.argv[3]) as blocking:
        groups += blocking.stream(range(4), n=2, max_slots=4, **SUMS)
    found = sorted([(trace.task_idx, trace.reward) for trace in group] for group in groups)
    assert found == sorted([[(index, 1)] * 2 for index in range(4)] * 2), found


async def tokens(client, folder):
    for trace in await client.run_group(0, 2, model=Model("toy", tokens=True), env="sums"):
        [row], [turn] = trace.sequences(), trace.turns
        prompt, sampled = b"\nWhat is 0 + 3?\n", trace.completion.encode()  # The toy's tokens are bytes.
        assert row.token_ids == list(prompt + sampled), row
        assert row.mask == [0] * len(prompt) + [1] * len(sampled), row
        assert row.logprobs == [0] * len(prompt) + [-1] * len(sampled), row
        assert (turn.row, turn.start, turn.end) == (0, len(prompt), len(row.mask)), turn


async def score(client, folder):
    traces = await client.run_group(0, 3, model=Model("toy", tokens=True), env="sums")
    traces[1].completion = ""
    scored = await client.score(traces, grouped=True, **CONTEST)
    assert [trace.reward for trace in scored] == [1 + 3, 0 + 3, 1 + 3], scored
    for before, after in zip(traces, scored, strict=True):
        assert (after.id, after.messages, after.sequences()) == (before.id, before.messages, before.sequences()), after


async def cancel(client, folder):
    before = (await client.status()).cancelled
    held = {"gate": str(folder / "gate")}
    work = [
        asyncio.create_task(client.run_group(held, 2, **options, **SUMS))
        for options in ({"tags": ["stale"]}, {"policy_version": 1}, {"policy_version": 2})
    ]
    await _running(client, 6)
    assert (await client.cancel(tag="stale"), await client.cancel(older_than=2)) == (1, 1)
    await _running(client, 2)
    (folder / "gate").touch()
    by_tag, by_version, kept = await asyncio.gather(*work, return_exceptions=True)
    assert (type(by_tag), type(by_version)) == (Cancelled, Cancelled), (by_tag, by_version)
    assert [trace.reward for trace in kept] == [1, 1], kept
    assert (await client.status()).cancelled == before + 4


async def status(client, folder):
    await client.wait_ready()
    work = asyncio.create_task(client.run_group({"gate": str(folder / "gate")}, 2, **SUMS))
    shown = await _running(client, 2)
    assert (shown.ready, [env.name for env in shown.envs]) == (True, ["sums", "contest"]), shown
    assert sorted((worker.state, worker.slots) for worker in shown.workers) == [("ready", 0), ("ready", 2)], shown
    while not (await client.status()).oldest:  # It comes with a worker's next beat.
        await asyncio.sleep(0.02)
    (folder / "gate").touch()
    await work
    assert (await client.status()).completed == shown.completed + 2
    assert (await client.info("contest")).requires_group_scoring
    assert [task["prompt"] for task in await client.tasks(1, 1, "sums")] == ["What is 1 + 3?"]


async def refusal(client, folder):
    for task, options, cause in (
        (99, SUMS, "out of range"),
        (0, CONTEST, "run_group"),
        (0, SUMS | {"env": "x"}, "sums"),
    ):
        [error] = await asyncio.gather(client.run_rollout(task, **options), return_exceptions=True)
        assert type(error) is BadRequest and cause in str(error), repr(error)


async def late_member(client, folder, slow_to_stop=False):
    task = {"gate": str(folder / "gate"), "waiting": 1, "slow_to_stop": slow_to_stop}
    work = [client.run_group(task, 4, timeout=2, **options) for options in (SUMS, CONTEST)]
    groups = await asyncio.gather(*work)
    (folder / "gate").touch()
    for traces, reward in zip(groups, (1, 1 + 3), strict=True):
        assert [trace.reward for trace in traces] == [reward, None, reward, reward], traces
        assert (traces[1].error.code, len(traces[1].turns)) == ("deadline", 1), traces[1]


async def late_member_that_is_slow_to_stop(client, folder):
    await late_member(client, folder, slow_to_stop=True)


async def _running(client, slots):
    while (shown := await client.status()).running != slots:
        await asyncio.sleep(0.02)
    return shown


async def main(case, address, key, folder):
    async with AsyncClient(address, key=key) as client, asyncio.timeout(60):
        await _running(client, 0)
        await globals()[case](client, Path(folder))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
