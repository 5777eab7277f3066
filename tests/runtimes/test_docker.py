# ruff: noqa: F401, F811
"""The container runtime, against a real Docker engine."""

import asyncio
import subprocess
import sys

import pytest

from rolloutd.runtimes import SandboxSpec
from rolloutd.runtimes.errors import SandboxStartError
from rolloutd.runtimes.settings import RuntimeSettings
from tests.rigs.docker import docker
from tests.runtimes.remote import clear_cache, container_settings, owner, sandboxes
from tests.runtimes.test_container import TestConformance

pytestmark = pytest.mark.rig

# A registry that wants a login, as the Registry API's specification has it answer.
REGISTRY = """
import http.server, json, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]}).encode()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="private"')
        self.send_header("Docker-Distribution-Api-Version", "registry/2.0")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

server = http.server.ThreadingHTTPServer(("127.0.0.1", 5000), Handler)
print("listening", flush=True)
server.serve_forever()
"""


@pytest.fixture
def settings(docker, tmp_path):
    settings = container_settings(docker, tmp_path)
    yield settings
    clear_cache(settings)
    assert docker.run("ps", "--all", "--quiet") == ""


async def test_an_image_whose_shell_dies_at_once_fails_with_its_last_words(sandboxes, docker, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "sh").write_bytes(b"\x7fELF for another machine")
    (tmp_path / "bin" / "sh").chmod(0o755)
    docker.add_image("localhost/foreign", tmp_path)
    with pytest.raises(SandboxStartError, match="exec format error") as raised:
        async with asyncio.timeout(60), sandboxes.open(SandboxSpec(image="localhost/foreign")):
            pass
    assert not raised.value.retryable


async def test_a_registry_that_wants_a_login_is_a_final_fault(sandboxes, docker):
    command = ["nsenter", f"--net={docker.network}", sys.executable, "-c", REGISTRY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as registry:
        try:
            registry.stdout.readline()
            with pytest.raises(SandboxStartError, match="login") as raised:
                async with sandboxes.open(SandboxSpec(image="127.0.0.1:5000/private")):
                    pass
        finally:
            registry.kill()
    assert not raised.value.retryable, raised.value
