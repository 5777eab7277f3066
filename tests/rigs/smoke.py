"""Uses each dependency once, through a real daemon, with nothing installed but rolloutd and its extras.

.ci/check-versions runs it on the lowest versions that pyproject.toml allows, and on the newest Python.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pyarrow.parquet
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rolloutd.clients import Client, Model
from rolloutd.runtimes.runtime import find_runtime

CLI = [sys.executable, "-P", "-m", "rolloutd.cli"]
TEMPLATE = """\
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
ENV = """
from mcp.server import MCPServer
from rolloutd.envs import Env, Task, ToolServer, reward

def calculator():
    server = MCPServer("calculator")

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    return server

class Tools(Env[Task]):
    server = ToolServer(calculator)

    async def rollout(self, task, r):
        await r.chat(tools=[self.server]).send(task.prompt)
        async with r.sandbox() as box:
            r.info["echo"] = (await box.run("echo hello")).stdout

    @reward
    def used_both(self, trace):
        return trace.info["echo"] == "hello\\n" and any(message["role"] == "tool" for message in trace.messages)
"""
CONFIG = """
[sandbox]
runtime = "subprocess"
[envs.tools]
env = "tools.py"
tasks = "saved"
[envs.math]
tasks = "tasks.parquet"
"""


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def check_daemon(client, metrics):
    client.wait_ready(timeout=300)
    group = client.run_group(0, 2, model=Model("toy"), env="tools")
    assert [trace.reward for trace in group] == [1, 1], group

    ids = save_tokenizer("tokenizer").encode("\\boxed{0.5}<|im_end|>", add_special_tokens=False)
    model = Model(os.path.abspath("tokenizer"), generate=lambda prompts, _: [(ids, [-1.0] * len(ids))] * len(prompts))
    client.resume(policy_version=3)
    trace = client.run_rollout(0, model=model, env="math")
    assert trace.reward == 1 and trace.sequences()[0].versions.count(3) == len(ids), trace
    assert b"rolloutd_rollouts_total" in urllib.request.urlopen(f"http://{metrics}/metrics").read()


def main():
    Path("tools.py").write_text(ENV)
    Path("rolloutd.toml").write_text(CONFIG, encoding="utf-16")
    Dataset.from_list([{"prompt": "What is 2 + 3?"}]).save_to_disk("saved")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Half?"], "answer": ["\\frac{1}{2}"]}), "tasks.parquet")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        metrics = f"127.0.0.1:{probe.getsockname()[1]}"
    address = f"ipc://{os.getcwd()}/daemon.sock"
    flags = "-c", "rolloutd.toml", "--bind", address, "--http", metrics, "--workers", "1", "--log-level", "warning"
    with subprocess.Popen([*CLI, "serve", *flags]) as daemon, Client(address) as client:
        try:
            check_daemon(client, metrics)
        finally:
            daemon.terminate()
    assert daemon.returncode == 0

    # The console renderer is another path through structlog than the daemon's JSON was.
    command = [*CLI, "eval", "arithmetic", "--model", "toy", "-n", "4", "-o", "run", "--log-level", "info"]
    done = subprocess.run(command, env=os.environ | {"ROLLOUTD_LOG_FORMAT": "console"}, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(Path("run/summary.json").read_text())["errors"] == 0, done.stderr
    assert all(map(find_runtime, ("container", "prime")))  # Their SDKs import.


if __name__ == "__main__":
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.chdir(scratch)
        main()
