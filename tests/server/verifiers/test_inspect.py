"""`inspect` on hosted environments, with each release of verifiers."""

import asyncio
import threading

import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, eventually
from tests.endpoint import ScriptedEndpoint
from tests.rigs.netns import loopback_only
from tests.server.verifiers.rig import HERE, PATIENCE, RELEASES, STOCK, python_of
from tests.shared_data import shared

pytestmark = pytest.mark.timeout(PATIENCE)


async def held_at(address, turn, relayed):
    """The inspection of a group while its model calls for this turn are held, and one of those prompts."""
    released, held = threading.Event(), []

    async def reply(body):
        if sum(message["role"] == "assistant" for message in body["messages"]) == turn:
            held.append(body["messages"])
            await eventually(released.is_set)
        return "an answer"

    with ScriptedEndpoint(reply) as endpoint:
        async with AsyncClient(address) as client:
            if relayed:
                await client.resume(policy_version=1)
            group = asyncio.create_task(client.run_group(0, 2, model=Model("m", endpoint.url)))
            await eventually(lambda: len(held) == 2 or group.done())
            inspection = await client.inspect((await client.status()).oldest[0].id)

            async def settled():
                env = (await client.status()).envs[0]
                return env.scored == env.completed and env  # Scores come with a worker's next beat.

            before = await eventually(settled)
            released.set()
            traces = await group

            async def counted():
                env = (await client.status()).envs[0]
                return env.scored == before.scored + 2 and env

            assert (await eventually(counted)).reward_sum - before.reward_sum == sum(t.reward for t in traces)
    return inspection, held[0]


def check_inspection(address, turn):
    direct, prompt = asyncio.run(held_at(address, turn, relayed=False))
    relayed, _ = asyncio.run(held_at(address, turn, relayed=True))
    assert "/verifiers/" in direct.stack
    assert [member.turns for member in (*direct.members, *relayed.members)] == [turn] * 4
    for member in direct.members if turn else ():  # verifiers adds a prompt to its trace only with the answer.
        assert [each["content"] for each in member.messages] == [each["content"] for each in prompt[:-1]]
    for member in relayed.members:
        assert [(wait.phase, wait.name) for wait in member.waits] == [("model", "m")]
        assert [each["content"] for each in member.messages] == [each["content"] for each in prompt]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_hosted_taskset_shows_its_conversation_and_its_stack(release, tmp_path):
    """A classic environment is checked in tests/server/training, which has a daemon for one."""
    path = f"{shared('stock-peers')}:{HERE / 'peers'}"
    variables = {"PYTHONPATH": path, "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    flags = "--python", python_of(release), "--workers", "1"
    with loopback_only(), Daemon(f"verifiers:{STOCK[release]}", *flags, env=variables) as daemon:
        check_inspection(daemon.address, turn=0)
