"""A real image registry that wants a login, on the loopback of a network namespace."""

import contextlib
import subprocess
from pathlib import Path

from tests.daemon import until
from tests.shared_data import ROOT, unavailable

PROGRAM = ROOT / ".peers/registry/usr/bin/docker-registry"
HOST = "127.0.0.1:5055"
USER, PASSWORD = "me", "secret"
REGISTRIES_CONF = f'[[registry]]\nlocation = "{HOST}"\ninsecure = true\n'  # For Podman and buildah: it has no TLS.

_HTPASSWD = "me:$2b$04$cS6AK78cuR9Teb0b43D7uOEUXOmiJQx.6jl0uned.D//sIUY4x3uy\n"
_CONFIG = """
version: 0.1
storage: {{filesystem: {{rootdirectory: {folder}/registry}}}}
http: {{addr: "{host}"}}
auth: {{htpasswd: {{realm: private, path: {folder}/htpasswd}}}}
"""


@contextlib.contextmanager
def private_registry(folder: Path, network: str):
    """`network` is the namespace's path. Gives the words that run a command in it."""
    if not PROGRAM.exists():
        unavailable("run tests/rigs/registry.sh first")
    (folder / "htpasswd").write_text(_HTPASSWD)
    (config := folder / "registry.yml").write_text(_CONFIG.format(folder=folder, host=HOST))
    log, inside = folder / "registry.log", ["nsenter", f"--net={network}"]
    with (
        log.open("w") as out,
        subprocess.Popen(
            [*inside, PROGRAM, "serve", config], stdout=out, stderr=out, env={"PATH": "/usr/bin"}
        ) as server,
    ):
        try:
            until(lambda: "listening on" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield inside
        finally:
            server.kill()
