import asyncio
from contextvars import ContextVar

import pytest

from rolloutd.system.tasks import BackgroundTasks, run_all


async def give(value):
    return value


async def test_a_background_task_does_not_inherit_its_starters_context():
    owner = ContextVar("owner", default="nobody")
    owner.set("a rollout")

    async def ask():
        return owner.get()

    assert await BackgroundTasks().start(ask()) == "nobody"


async def test_closing_cancels_and_forgets_every_task():
    tasks = BackgroundTasks()
    waiting = tasks.start(asyncio.Event().wait())
    assert list(tasks) == [waiting]
    await tasks.aclose()
    assert waiting.cancelled() and not tasks


async def test_the_first_exception_cancels_the_others_before_it_is_raised():
    never = asyncio.Future()

    async def fail():
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        await run_all(give(1), asyncio.wait_for(never, None), fail())
    assert never.cancelled()


async def test_a_race_gives_the_winners_result():
    assert await run_all(asyncio.Event().wait(), give(7), until=asyncio.FIRST_COMPLETED) == 7
