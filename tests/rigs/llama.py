"""A real llama.cpp server with SmolLM2-135M-Instruct, and the same model in transformers."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests.shared_data import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RIGS, PEERS = ROOT / "tests/rigs", ROOT / ".peers"


@contextmanager
def llama_server(*options):
    """Gives the base URL. The first use installs and converts, which takes minutes."""
    subprocess.run([RIGS / "llama.sh"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PEERS / "llama/bin/llama-server", "-m", PEERS / "llama/smol.gguf", "--host", "127.0.0.1"]
    server = subprocess.Popen([*command, "--port", str(port), "-t", "1", "--jinja", *options])
    try:
        while not _is_ready(port):
            assert server.poll() is None, "llama-server exited"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def _is_ready(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def forward_pass(token_ids, model=MODEL):
    """Each token's logprob given those before it. The first has none, and gets 0."""
    command = [PEERS / "torch/bin/python", RIGS / "forward_pass.py", model]
    done = subprocess.run(command, input=json.dumps(token_ids), stdout=subprocess.PIPE, text=True, check=True)
    return [0.0, *json.loads(done.stdout)]
