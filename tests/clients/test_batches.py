"""`batches`, through a real daemon."""

import asyncio
import itertools
import json
import subprocess
import sys
from collections import Counter
from contextlib import aclosing, closing
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.clients import AsyncClient, BadRequest, Client, Model, NoBatch
from rolloutd.clients.batches.order import deal
from tests.daemon import Daemon, eventually, until

TOY = Model("toy", tokens=True)
LOTTERY = Path(__file__).with_name("lottery.py")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    config = tmp_path_factory.mktemp("batches") / "rolloutd.toml"
    env = f'env = "{LOTTERY}"\nworkers = 1'
    config.write_text(f"[envs.fast]\n{env}\n[envs.slow]\n{env}\noptions = {{count = 7, seconds = 0.1}}\n")
    with Daemon("--config", config) as running:
        yield running


@pytest.fixture
def client(daemon):
    with Client(daemon.address) as connected:
        yield connected
    until(lambda: not daemon.status()["running"])


def take(client, count, mix="fast", groups=2, n=2, **options):
    with closing(client.batches(mix, groups, n, **{"model": TOY, **options})) as batches:
        return list(itertools.islice(batches, count))


def indexes(batches, env="fast"):
    return [group[0].task_idx for batch in batches for group in batch.groups if group[0].env == env]


def prompts(batches):
    return sorted(group[0].task["prompt"] for batch in batches for group in batch.groups)


def total(batches, name):
    return sum(batch.metrics.get(name, 0) for batch in batches)


def test_dropped_spares_are_counted(client):
    [batch] = take(client, 1, tasks=[{"prompt": "a"}, {"prompt": "b"}], epochs=1, keep=lambda group: True, spare=3)
    assert batch.metrics["dropped/spares"] == 6


def test_a_fast_environment_does_not_crowd_out_a_slow_one(client):
    batches = take(client, 6, {"fast": 1, "slow": 3}, groups=4)
    assert [Counter(group[0].env for group in batch.groups) for batch in batches] == [{"fast": 1, "slow": 3}] * 6
    assert batches[-1].metrics["epoch/fast"] < 2  # Nor is it sampled in vain: 6 of its 10 tasks were delivered.
    assert {trace.tags for batch in batches for group in batch.groups for trace in group} == {()}
    assert all(type(value) in (int, float) for batch in batches for value in batch.metrics.values())


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(1, 9))
def test_the_mix_never_drifts(weights, groups):
    weights = {str(index): weight for index, weight in enumerate(weights)}
    credits, delivered = dict.fromkeys(weights, 0.0), Counter()
    for batch in range(1, 30):
        places, credits = deal(weights, credits, {}, groups)
        delivered += places
        assert all(abs(delivered[env] - batch * groups * w / sum(weights.values())) < 2 for env, w in weights.items())


def test_each_epoch_is_a_seeded_shuffle(client):
    first, again, other = (indexes(take(client, 99, groups=1, epochs=2, seed=s, max_slots=2)) for s in (1, 1, 2))
    assert sorted(first[:10]) == sorted(first[10:]) == list(range(10))
    assert first == again != other and first[:10] != first[10:]


def test_the_last_batch_may_be_short_and_an_ended_environment_leaves_the_mix(client):
    batches = take(client, 99, ["fast", "slow"], groups=4, epochs=1)
    assert [len(batch.groups) for batch in batches] == [4, 4, 4, 4, 1]
    assert (sorted(indexes(batches)), sorted(indexes(batches, "slow"))) == (list(range(10)), list(range(7)))


def test_a_state_resumes_with_no_task_repeated_and_none_skipped(client):
    batches, state = [], None
    while more := take(client, 1, {"fast": 2, "slow": 1}, groups=5, epochs=2, state=state):
        batches += more
        state = json.loads(json.dumps(more[0].state))
    assert (Counter(indexes(batches)), Counter(indexes(batches, "slow"))) == (
        dict.fromkeys(range(10), 2),
        dict.fromkeys(range(7), 2),
    )
    assert [batch.metrics["groups/slow"] for batch in batches[:3]] == [2, 1, 2]


def test_ranks_share_the_tasks(client):
    shares = [indexes(take(client, 99, epochs=1, rank=rank, world_size=3)) for rank in range(3)]
    assert (sorted(map(len, shares)), sorted(itertools.chain(*shares))) == ([3, 3, 4], list(range(10)))


def test_useless_groups_are_dropped_and_the_batch_is_refilled(client):
    rewards = {"flat": [0.5], "rounding": [0.3, 0.1 + 0.2], "a": [0, 1], "b": [0, 2], "long": [0, 9], "broken": [None]}
    tasks = [{"prompt": name, "rewards": each} for name, each in rewards.items()]
    batches = take(client, 9, tasks=tasks, epochs=1, groups=3, keep=lambda group: group[1].reward < 9)
    assert prompts(batches) == ["a", "b"]
    dropped = {why: total(batches, f"dropped/{why}") for why in ("no_signal", "keep", "failed", "stale")}
    assert dropped == {"no_signal": 2, "keep": 1, "failed": 3, "stale": 0}
    [batch] = batches
    assert (batch.metrics["tasks_given_up"], batch.metrics["errors/failure"]) == (1, 6)
    assert (batch.metrics["reward/fast"], batch.metrics["batch_reward/fast"]) == (pytest.approx(13.6 / 10), 0.75)
    assert prompts(take(client, 1, tasks=tasks[:2], need_signal=False, epochs=1)) == ["flat", "rounding"]


def test_a_failed_task_gets_another_turn(client, tmp_path):
    [batch] = take(client, 9, tasks=[{"prompt": "flaky", "fails_until": str(tmp_path / "up")}], epochs=1)
    assert (batch.metrics["dropped/failed"], batch.advantages) == (1, [[-0.5, 0.5]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"tasks": [{"rewards": [1]}], "groups": 16},
            r"2[5-8]\d groups in a row .* had equal rewards \(the last all 1\)",
        ),
        ({"tasks": [{"rewards": [None]}]}, r"3[3-6] groups in a row .* failure: dealt a failure"),
        ({"tasks": [{"rewards": [None]}], "epochs": 1}, r"ended before the first batch.* 3 failed .*dealt a failure"),
        ({"tasks": [{"gate": "/nowhere"}], "max_wait": 0.3}, r"max_wait.* fast has 4 groups running"),
    ],
)
def test_it_says_why_no_batch_comes(client, options, words):
    with pytest.raises(NoBatch, match=words):
        take(client, 1, **options)


async def test_tasks_that_fail_at_once_do_not_end_a_run_whose_good_tasks_are_slow(daemon, tmp_path):
    async with AsyncClient(daemon.address) as client:
        options = {"model": TOY, "epochs": 1, "max_tries": 50}
        tasks, before = (
            [{"prompt": "slow", "gate": str(tmp_path / "gate")}, {"rewards": [None]}],
            daemon.status()["failed"],
        )
        async with aclosing(client.batches("fast", 1, 2, tasks=tasks, **options)) as batches:
            batch = asyncio.ensure_future(anext(batches))
            await eventually(lambda: daemon.status()["failed"] - before >= 2 * 33)
            (tmp_path / "gate").touch()
            assert prompts([await batch]) == ["slow"] and (await batch).metrics["dropped/failed"] == 33


def test_it_says_so_if_the_trainer_forgot_to_resume(client):
    client.pause()
    with pytest.raises(NoBatch, match=r"call resume\(\)"):
        take(client, 1, max_wait=0.2)


def test_work_goes_on_while_the_trainer_steps_and_is_carried_over(client, daemon):
    finished = []
    with closing(
        client.batches("slow", 2, 2, model=TOY, max_slots=2, keep=lambda g: not finished.append(g))
    ) as batches:
        next(batches)
        until(lambda: len(finished) == 4)  # One group at a time, so each was started after the batch was taken.
        assert not daemon.status()["running"]
        assert next(batches).groups == finished[2:4]


async def test_stale_work_is_cancelled_and_run_again_and_other_requests_are_spared(daemon, tmp_path):
    gate = tmp_path / "gate"
    tasks = [{"prompt": "quick"}] * 6
    async with AsyncClient(daemon.address) as client:
        [first] = [b async for b in client.batches("fast", 1, 2, model=TOY, tasks=range(6), epochs=1, world_size=6)]
        tasks[indexes([first])[0]] = straggler = {"prompt": "straggler", "gate": str(gate)}
        await client.resume(policy_version=10)
        own = asyncio.ensure_future(client.run_rollout(straggler, model=TOY, env="fast"))
        seen, version = [], 10
        batches = client.batches("fast", 1, 2, model=TOY, tasks=tasks, epochs=1, max_staleness=2, max_tries=9)
        async for batch in batches:
            seen.append(batch)
            assert version - batch.arrays()["versions"].max() == batch.metrics["staleness/max"] <= 2
            if len(seen) == 5:
                gate.touch()
            await client.resume(policy_version=(version := version + 1))
        assert prompts(seen) == ["quick"] * 5 + ["straggler"]
        assert total(seen, "dropped/stale") >= 1 and (await own).reward == 0


def test_with_no_staleness_nothing_is_sampled_ahead_or_wasted(client):
    version, batches = 0, []
    client.resume(policy_version=version)
    for batch in client.batches({"fast": 5, "slow": 1}, 4, 2, model=TOY, max_staleness=0, epochs=1):
        batches.append(batch)
        assert set(batch.arrays()["versions"].flat) == {-1, version} and batch.metrics["running_groups"] == 0
        client.resume(policy_version=(version := version + 1))
    assert (len(batches), total(batches, "dropped/tokens")) == (5, 0)


def test_a_trainer_that_takes_several_versions_for_a_batch_is_not_run_ahead_of(client):
    version, batches = 0, []
    client.resume(policy_version=version)
    for batch in client.batches("fast", 2, 2, model=TOY, max_staleness=3, epochs=2):
        batches.append(batch)
        client.resume(policy_version=(version := version + 4))
    assert Counter(indexes(batches)) == dict.fromkeys(range(10), 2)
    later = batches[5:]  # The pace is not known in the first step.
    assert [total(later, name) for name in ("running_groups", "ready_groups", "dropped/stale")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("cancel", "versions"),
    [({"older_than": 1}, {1}), ({"tag": "mine"}, {1}), ({"older_than": 0}, {0}), ({"tag": "other"}, {0})],
)
def test_the_trainers_own_cancel_reaches_groups_that_are_ready(client, cancel, versions):
    finished = []
    client.resume(policy_version=0)
    batches = client.batches("fast", 5, 2, model=TOY, epochs=1, tags=["mine"], keep=lambda g: not finished.append(g))
    first = next(batches)
    until(lambda: len(finished) == 10)
    client.resume(policy_version=1)
    client.cancel(**cancel)
    [second] = batches
    assert {trace.policy_version for group in second.groups for trace in group} == versions
    assert sorted(indexes([first, second])) == list(range(10))


async def test_leaving_the_loop_cancels_the_rest(daemon):
    async with AsyncClient(daemon.address) as client:
        tasks = [{}, {"gate": "/nowhere"}]
        async with aclosing(client.batches("fast", 1, 2, model=TOY, tasks=tasks, epochs=1)) as batches:
            await anext(batches)
            await eventually(lambda: daemon.status()["running"])
        await eventually(lambda: not daemon.status()["running"])


def test_batches_go_on_through_a_restart_of_the_daemon():
    with Daemon(LOTTERY, "--workers", "1") as daemon, Client(daemon.address) as client:
        batches = client.batches(groups=2, n=2, model=TOY, epochs=1)
        seen = [next(batches)]
        daemon.stop()
        daemon.start()
        assert sorted(indexes([*seen, *batches], "lottery")) == list(range(10))


def test_arrays_hold_every_row_of_the_scored_members(client):
    task = {"rewards": [1, None, 0, 5], "chats": [None, None], "fresh": True}
    [batch] = take(client, 1, groups=1, n=4, tasks=[task], policy_version=3)
    assert batch.advantages == [[-1, -2, 3]]
    rows = [row for trace in batch.groups[0] for row in trace.sequences()]
    padded, packed = batch.arrays(pad_id=999), batch.arrays(packed=True)
    assert (padded["member"].tolist(), padded["rewards"].tolist()) == ([0, 0, 1, 1, 2, 2], [1, 1, 0, 0, 5, 5])
    for number, (row, advantage) in enumerate(zip(rows, [-1, -1, -2, -2, 3, 3], strict=True)):
        length, (start, end) = len(row.token_ids), packed["offsets"][number : number + 2]
        wanted = {name: getattr(row, name) for name in ("token_ids", "mask", "logprobs", "versions")}
        wanted |= {"advantages": [advantage * bit for bit in row.mask], "positions": list(range(length))}
        for name, values in wanted.items():
            assert padded[name][number, :length].tolist() == packed[name][start:end].tolist() == values
            assert set(padded[name][number, length:].tolist()) <= {{"token_ids": 999, "versions": -1}.get(name, 0)}
        assert padded["attention_mask"][number].sum() == padded["lengths"][number] == length


def advantages_by_turn(batch):
    """For each row, the advantage of each run of sampled tokens."""
    arrays, rows = batch.arrays(), []
    for mask, advantages in zip(arrays["mask"], arrays["advantages"], strict=True):
        rows.append(advantages[numpy.flatnonzero(numpy.diff(mask.astype(int), prepend=0) == 1)].tolist())
    return rows


def test_each_player_is_compared_with_the_same_player(client):
    outcomes = [{"white": 1, "black": -1}] * 3 + [{"white": -1, "black": 1}]
    [batch] = take(client, 1, groups=1, n=4, tasks=[{"rewards": outcomes, "chats": ["white", "black", "white"]}])
    assert [(row.chat, row.reward) for row in batch.groups[0][0].sequences()] == [("black", -1), ("white", 1)]
    assert advantages_by_turn(batch) == [[-0.5], [0.5, 0.5]] * 3 + [[1.5], [-1.5, -1.5]]
    assert (batch.metrics["reward/fast/white"], batch.groups[0][0].token_breaks) == (0.5, 0)


def test_a_game_that_one_player_always_wins_has_no_signal(client):
    task = {"rewards": [{"white": 1, "black": -1}], "chats": ["white", "black"]}
    with pytest.raises(NoBatch, match="1 had equal rewards"):
        take(client, 1, tasks=[task], epochs=1)


def test_each_turn_is_compared_with_the_same_turn(client):
    task = {"rewards": [{0: 1, 1: 0}, {0: 0, 1: 1}], "chats": [None, None]}
    [batch] = take(client, 1, groups=1, tasks=[task])
    assert [span.reward for span in batch.groups[0][0].sequences()[0].spans] == [1, 0]
    assert (batch.advantages, advantages_by_turn(batch)) == ([[0, 0]], [[0.5, -0.5], [-0.5, 0.5]])


def test_arrays_need_token_data(client):
    [batch] = take(client, 1, model=Model("toy"))
    with pytest.raises(Exception, match="tokens=True"):
        batch.arrays()


STATE = {"seed": 0, "rank": 0, "world_size": 1}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mix": {"fast": -1}}, "weight of fast"),
        ({"mix": {"fast": 0}}, "weight above 0"),
        ({"mix": {"fsat": 1}}, "fsat"),
        ({"mix": [0, 1]}, "tasks="),
        ({"mix": None}, "fast"),
        ({"n": 1}, "need_signal=False"),
        ({"groups": 0}, "groups is 0"),
        ({"max_wait": None}, "max_wait is None"),
        ({"seed": None}, "seed is None; it must be a whole number$"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"tasks": iter([0])}, "list or a dataset"),
        ({"tasks": []}, "no tasks"),
        ({"tasks": {"slow": [0]}}, "the mix only fast"),
        ({"tasks": [{"gate": 5}]}, "task 0 of fast was refused.*gate"),
        ({"state": "{}"}, "batch.state"),
        ({"state": STATE, "seed": 1}, "seed=0"),
        ({"state": STATE | {"envs": {"fast": {"size": 11}}}}, "had 11 tasks"),
    ],
)
def test_a_mistake_is_named(client, options, words):
    with pytest.raises(BadRequest, match=words):
        take(client, 1, **options)


def test_the_trainers_own_exception_reaches_it(client):
    with pytest.raises(ZeroDivisionError):
        take(client, 1, keep=lambda group: 1 / 0)


def test_the_client_imports_without_numpy_or_torch():
    code = "import sys, rolloutd.clients; sys.exit(bool({'numpy', 'torch', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
