"""What only a real daemon can show of an environment's faults."""

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, eventually

ENV = """
import threading
from rolloutd.envs import Env, reward

class Hangs(Env):
    def tasks(self):
        return ["hang", "fine"]

    @reward
    def value(self, task):
        if task.prompt == "hang":
            threading.Event().wait()
        return 1
"""


async def test_a_worker_with_a_hung_reward_is_replaced(tmp_path):
    (tmp_path / "hangs.py").write_text(ENV)
    with Daemon(str(tmp_path / "hangs.py"), "--workers", "1:1", "--reward-timeout", "2") as daemon:

        def pids():
            return [worker["pid"] for worker in daemon.status()["workers"]]

        (first,) = pids()
        async with AsyncClient(daemon.address) as client:
            hung = await client.run_rollout(0, model=Model("toy"))
            assert (hung.reward, hung.error.code, hung.attempts) == (None, "reward_timeout", 1)
            await eventually(lambda: first not in pids())
            assert (await client.run_rollout(1, model=Model("toy"))).reward == 1
