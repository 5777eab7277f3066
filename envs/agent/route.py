"""How an agent reaches the worker's proxy, from each kind of sandbox."""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ...inference.proxy.server import Proxy
from ...protocol.errors import Failure
from ...protocol.trace import Phase
from ...runtimes.sandbox import Sandbox

_SOCKET = "proxy.sock"
_RELAY = Path(__file__).with_name("relay.py").read_text()

# Arguments: the socket, the relay's source, and a port for socat, which cannot report one that the kernel chose.
_START_RELAY = """
if command -v python3 >/dev/null; then exec python3 -I -S -c "$2" "$1"; fi
command -v socat >/dev/null || { echo "it has neither python3 nor socat. Add one to the image." >&2; exit 127; }
socat "TCP-LISTEN:$3,bind=127.0.0.1,fork,backlog=1024,nodelay" "UNIX-CONNECT:$1" </dev/null >/dev/null 2>&1 &
socat -u /dev/null "TCP:127.0.0.1:$3,retry=500,interval=0.02" && echo "$3"
"""


@asynccontextmanager
async def proxy_url(proxy: Proxy, box: Sandbox, sockets: Path) -> AsyncIterator[str]:
    """The proxy's base URL as seen inside `box`, which was given the host folder `sockets`."""
    if box.host.route == "loopback":
        yield await proxy.url()
    elif box.host.route == "tunnel":
        yield await box.tunnel(await proxy.port())
    else:
        await proxy.listen(sockets / _SOCKET)
        port = str(random.randrange(20_000, 30_000))
        relay = await box.start(["sh", "-c", _START_RELAY, "sh", f"{box.host.sockets}/{_SOCKET}", _RELAY, port])
        try:
            started = await relay.wait()
            if not started.stdout.strip().isdecimal():
                cause = f"the sandbox could not start the relay to the model proxy: {started.stderr.strip()[-1000:]}"
                raise Failure(cause, phase=Phase.AGENT, code="agent_start")
            yield f"http://127.0.0.1:{started.stdout.strip()}"
        finally:
            await relay.kill()
