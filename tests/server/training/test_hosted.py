"""A hosted verifiers environment in a training run."""

import asyncio

import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, eventually
from tests.rigs.netns import loopback_only
from tests.server.training.conftest import env_status, kill_busy_workers, start
from tests.server.training.peers import Held
from tests.server.verifiers.rig import HERE, PATIENCE, python_of
from tests.server.verifiers.test_inspect import check_inspection

pytestmark = [pytest.mark.rig, pytest.mark.timeout(PATIENCE)]


async def rough_group(daemon):
    """Its first turns meet a pause, and its second ones an outage and then a worker's death."""
    with Held(lambda prompt: True) as engine:
        async with AsyncClient(daemon.address) as client:
            await client.resume(policy_version=1)
            group = start(client.run_group(0, 2, model=Model("m", engine.url)))
            await eventually(lambda: engine.holding == 2)
            await client.pause()
            engine.holds = lambda prompt: prompt != "first"
            await client.pause(wait=True)
            engine.refuses = lambda prompt: 503
            await client.resume(policy_version=2)
            await eventually(lambda: len(engine.requests) > 2 + 2 * 5)  # More than their retries.
            engine.refuses = lambda prompt: None
            await eventually(lambda: engine.holding == 2)
            kill_busy_workers(daemon)
            await eventually(lambda: engine.disconnects == 2)
            engine.holds = lambda prompt: False
            traces = await group
    assert sorted(engine.answered) == ["first"] * 2 + ["second"] * 2
    assert [body["cache_salt"] for body in engine.requests] == ["1"] * 2 + ["2"] * (len(engine.requests) - 2)
    for trace in traces:
        assert (trace.error, trace.reward, trace.attempts, trace.policy_version) == (None, 1, 2, 1)
        assert [turn.policy_version for turn in trace.turns] == [1, 2]
        assert (trace.usage.replayed_tokens, trace.usage.discarded_tokens) == (trace.turns[0].output_tokens, 0)


async def group_with_other_prompts_in_its_rerun(daemon):
    before = env_status(daemon)["discarded_tokens"]
    with Held(lambda prompt: prompt == "second") as engine:
        async with AsyncClient(daemon.address) as client:
            await client.resume(policy_version=1)
            group = start(client.run_group(1, 2, model=Model("m", engine.url)))
            await eventually(lambda: len(engine.answered) == 4 and engine.holding == 2)
            kill_busy_workers(daemon)
            await eventually(lambda: engine.disconnects == 2)
            engine.holds = lambda prompt: False
            traces = await group
    lost = sum(trace.turns[1].output_tokens for trace in traces)
    assert sum(trace.usage.discarded_tokens for trace in traces) == lost > 0
    await eventually(lambda: env_status(daemon)["discarded_tokens"] == before + lost)


async def group_sent_before_the_first_resume(daemon):
    with Held(lambda prompt: prompt == "second") as engine:
        async with AsyncClient(daemon.address) as client:
            group = start(client.run_group(0, 2, model=Model("m", engine.url), policy_version=3))
            await eventually(lambda: engine.holding == 2)
            await client.resume(policy_version=4)
            engine.holds = lambda prompt: False
            assert [trace.policy_version for trace in await group] == [3, 3]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    args = "verifiers:classic-turns", "--python", python_of("0.2.0"), "--workers", "1"
    variables = {"PYTHONPATH": str(HERE / "peers"), "HOME": str(tmp_path_factory.mktemp("home")), "HF_HUB_OFFLINE": "1"}
    with loopback_only(), Daemon(*args, env=variables) as running:
        yield running


@pytest.mark.parametrize(
    "run", [rough_group, group_with_other_prompts_in_its_rerun, group_sent_before_the_first_resume]
)
def test_a_hosted_environment_keeps_and_labels_its_turns(daemon, run):
    asyncio.run(run(daemon))


def test_a_hosted_environment_can_be_inspected(daemon):
    check_inspection(daemon.address, turn=1)
