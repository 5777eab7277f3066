import asyncio
import contextlib
import re
import subprocess
from pathlib import Path

from rolloutd.clients import Model
from tests.daemon import eventually
from tests.rigs.netns import is_isolated
from tests.shared_data import ROOT

DEPLOY = ROOT / "deploy"
HELD = Path(__file__).with_name("held.py")
TOY = Model("toy")
TRAINER, SERVER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"tcp://{SERVER}:5000"


def documented(words):
    """The block of commands in docs/deploy.md that holds these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    [block] = [block for block in blocks if words in block]
    return block


@contextlib.contextmanager
def cable_to(pid):
    """Join our own network namespace, as TRAINER, to that of `pid`, as SERVER."""
    assert is_isolated()

    def ip(commands, *prefix):
        subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)

    ip(f"link add trainer type veth peer name server netns {pid}")
    try:
        ip(f"address add {TRAINER}/24 dev trainer\nlink set trainer up")
        ip(f"address add {SERVER}/24 dev server\nlink set server up", "nsenter", "--target", str(pid), "--net")
        yield
    finally:
        subprocess.run(["ip", "link", "delete", "trainer"], capture_output=True)  # It may have gone with its peer.


async def hold(client, count, gate, env="held"):
    """Start rollouts that wait for the file `gate`. Gives their future traces once the daemon has them all."""
    tasks = [{"prompt": str(number), "gate": gate} for number in range(count)]
    traces = asyncio.gather(*(client.run_rollout(task, model=TOY, env=env) for task in tasks))
    await status_where(client, lambda status: status.running + status.queued == count)
    return traces


async def status_where(client, condition):
    async def matching():
        status = await client.status(timeout=60)
        return condition(status) and status

    return await eventually(matching)


def assert_none_lost(traces, reward=1.0):
    assert [(trace.error, trace.reward, trace.info.get("output")) for trace in traces] == [
        (None, reward, str(number)) for number in range(len(traces))
    ]
