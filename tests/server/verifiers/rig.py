"""One daemon with every environment, and a process for each verifiers release that holds its client and its server."""

import concurrent.futures
import itertools
import json
import os
import signal
import site
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from tests.daemon import Daemon
from tests.rigs.netns import loopback_only
from tests.server.verifiers.model import Model, save_tokenizer
from tests.shared_data import ROOT, shared, unavailable

HERE = Path(__file__).parent
RELEASES = ("0.2.0", "0.3.1", "0.4.0")
NEWEST = "0.4.1.dev86"  # A pre-release, which speaks 0.4's dialect.
STOCK = {"0.2.0": "stock_env_020"} | dict.fromkeys(("0.3.1", "0.4.0", NEWEST), "stock_env_040")
NULL_HARNESS = {"agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}}
VARIABLES = {"LISTED_KEY": "listed-0123456789", "LISTED_TEAM": "team-0123456789", "PRIVATE": "private-0123456789"}
PATIENCE = 240  # A dozen programs import verifiers at once.


def python_of(release):
    python = ROOT / ".peers" / f"verifiers-{release}" / "bin" / "python"
    if not python.exists():
        unavailable("run `tests/rigs/verifiers.sh all` first")
    return str(python)


def environments(slow):
    """Each hosted one costs an import of verifiers, so those that only slow tests use are left out without them."""
    envs = {}
    for release in RELEASES:
        envs[f"native-{release}"] = {"env": str(HERE / "native_sums.py"), "dialect": f"verifiers-{release[:3]}"}
        envs[f"game-{release}"] = envs[f"native-{release}"] | {"env": str(ROOT / "tests/clients/duel.py")}
        envs[f"stock-{release}"] = {"env": f"verifiers:{STOCK[release]}", "python": python_of(release)}
    envs[f"stock-{NEWEST}"] = {"env": f"verifiers:{STOCK[NEWEST]}", "python": python_of(NEWEST)}
    for release in RELEASES[: 2 if slow else 1]:
        classic = {"env": "verifiers:classic-sums", "python": python_of(release), "options": {"count": 3}}
        envs[f"classic-{release}"] = classic
    envs["classic-0.2.0"]["workers"] = "2:2"
    envs["tools-0.4.0"] = {"env": "verifiers:tool_sums", "python": python_of("0.4.0"), "options": NULL_HARNESS}
    envs["duel-0.4.0"] = envs["stock-0.4.0"] | {"options": {"id": "stock_duel"}}
    if slow:
        envs["pair-0.4.0"] = envs["stock-0.4.0"] | {"options": {"id": "stock_pair"}}
    return {
        name: {"workers": "1:1", "start_timeout": PATIENCE, "bind": f"tcp://127.0.0.1:{port}"} | env
        for port, (name, env) in enumerate(envs.items(), 5100)
    }


class StockError(Exception):
    """What the stock client raised."""


class Peer:
    """Works peers/driver.py."""

    def __init__(self, release, variables, log):
        command = [python_of(release), str(HERE / "peers" / "driver.py"), site.getsitepackages()[0]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        self._process = subprocess.Popen(command, env=os.environ | variables, text=True, process_group=0, **pipes)
        self._ids = itertools.count()
        self._answers = {}
        self.deltas = defaultdict(list)  # By the `watch` of a run.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def start(self, command, **arguments):
        answer = concurrent.futures.Future()
        answer.id = next(self._ids)
        self._answers[answer.id] = answer
        print(json.dumps({"id": answer.id, "command": command, **arguments}), file=self._process.stdin, flush=True)
        return answer

    def call(self, command, **arguments):
        return self.start(command, **arguments).result(PATIENCE)

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)  # With the helpers that an environment has forked.
        self._reader.join()
        self._process.communicate()

    def _read(self):
        for line in map(json.loads, self._process.stdout):
            if "delta" in line:
                self.deltas[line["watch"]].append(line["delta"])
            elif "error" in line:
                self._answers.pop(line["id"]).set_exception(StockError(line["error"]))
            else:
                self._answers.pop(line["id"]).set_result(line["value"])
        for answer in self._answers.values():
            answer.set_exception(RuntimeError("the driver has ended"))


@dataclass
class Rig:
    daemon: Daemon
    envs: dict
    peers: dict
    model: Model
    tokenizer: str
    variables: dict

    def address(self, env):
        return self.envs[env]["bind"]

    def client(self, kind, **changes):
        config = {"type": kind, "base_url": self.model.url, "api_key_var": "LISTED_KEY"}
        if kind == "train":
            config |= {"renderer_model_name": self.tokenizer, "renderer": {"name": "qwen3"}}
        return config | changes

    def start(self, env, model, kind="eval", *, task=1, address=None, client=None, **more):
        """One rollout, from the stock client of the release that ends the environment's name."""
        family, release = env.split("-")
        plugin = {"id": "rolloutd-taskset", "address": self.address(env)}
        own = {"stock": STOCK[release], "pair": STOCK[release], "tools": "tool_sums"}.get(family)
        return self.peers[release].start(
            "run",
            address=address or self.address(env),
            client=self.client(kind, **client or {}),
            model=model,
            task=task,
            taskset={"id": own} if own else plugin,
            **more,
        )

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).result(PATIENCE)

    def workers(self, env):
        return [worker["pid"] for worker in self.daemon.status()["workers"] if worker["env"] == env]


@contextmanager
def full_rig(folder, slow):
    envs = environments(slow)
    (folder / "no-index").mkdir()
    variables = VARIABLES | {
        "HOME": str(folder),
        "PYTHONPATH": f"{shared('stock-peers')}:{HERE / 'peers'}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "HF_HUB_OFFLINE": "1",
        # For the `null` harness, which installs what it needs with uv.
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "UV_FIND_LINKS": str(ROOT / ".peers" / "verifiers-wheels"),
        "UV_DEFAULT_INDEX": (folder / "no-index").as_uri(),
        "UV_PYTHON": python_of("0.4.0"),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    with ExitStack() as stack:
        stack.enter_context(loopback_only())
        model = stack.enter_context(Model(save_tokenizer(folder / "tokenizer")))
        log = stack.enter_context((folder / "peers.log").open("w"))
        peers = {release: Peer(release, variables, log) for release in (*RELEASES, NEWEST)}
        for peer in peers.values():
            stack.callback(peer.close)
        config = {
            "envs": envs,
            "record": str(folder / "recording"),
            "secrets": {"LISTED_KEY": [model.url], "LISTED_TEAM": [model.url]},
            "model": {"allowed_urls": [model.url.removesuffix("/v1")]},
        }
        (folder / "daemon.toml").write_text(tomli_w.dumps(config))
        ambient = {"OPENAI_CUSTOM_HEADERS": f"X-Ambient: {VARIABLES['PRIVATE']}"}
        daemon = stack.enter_context(Daemon("-c", str(folder / "daemon.toml"), env=variables | ambient, wait=False))
        for name, env in envs.items():
            peers[name.split("-")[1]].call("wait", address=env["bind"], timeout=PATIENCE)
        yield Rig(daemon, envs, peers, model, str(folder / "tokenizer"), variables)
