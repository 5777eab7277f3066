import asyncio
import random
import threading
import time

from rolloutd.envs.scope import threads
from tests.envs.harness import eventually


async def test_no_call_is_lost_while_threads_come_and_go(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.001)
    pool, rng, used = threads.Threads(), random.Random(0), set()

    def work(number, pause):
        used.add(threading.current_thread())
        time.sleep(pause)
        return number

    async def caller():
        for number in range(100):
            pause = rng.choice([0, 0, 0.002])
            assert await pool.run(lambda number=number, pause=pause: work(number, pause), "work") == number
            await asyncio.sleep(rng.choice([0, 0.001]))

    await asyncio.gather(*(caller() for _ in range(8)))
    await eventually(lambda: not any(thread.is_alive() for thread in used))


async def test_a_call_runs_once_a_thread_can_be_started_again(monkeypatch):
    def refuse(thread):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert await asyncio.wait_for(threads.Threads().run(lambda: 7, "work"), 30) == 7


async def test_a_cancelled_call_counts_as_hung_only_after_its_time():
    pool, started, release = threads.Threads(), threading.Event(), threading.Event()
    call = asyncio.create_task(pool.run(lambda: (started.set(), release.wait()), "tool wait"))
    await eventually(started.is_set)
    assert pool.hung(0) is None
    call.cancel()
    await asyncio.wait([call])
    assert (pool.hung(3600), pool.hung(0)) == (None, "tool wait")
    release.set()
    await eventually(lambda: pool.hung(0) is None)
