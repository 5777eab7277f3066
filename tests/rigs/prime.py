"""A stand-in for Prime's sandbox and tunnel services, for the real SDKs to talk to. Needs root and bubblewrap.

Its routes and replies follow what the SDKs' source expects; it has not been compared with the hosted service.
"""

import asyncio
import collections
import itertools
import os
import shutil
import struct
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web
from prime_sandboxes import Config
from prime_sandboxes._proto.command_session import command_session_pb2 as pb
from prime_tunnel import TunnelClient
from prime_tunnel.binary import FRPC_VERSION

from tests.rigs.netns import is_isolated, loopback_only
from tests.rigs.prime_machine import Machine
from tests.shared_data import unavailable

KEY = "stand-in-key"
TIME = "2100-01-01T00:00:00Z"
SANDBOX = "/api/v1/sandbox"
TUNNEL = "/api/v1/tunnel"

# In place of frpc and its server: a Unix socket that leads to the local port.
FRPC = """#!{python} -I
import os, pathlib, signal, subprocess, sys, time, tomllib
proxy = tomllib.load(open(sys.argv[2], "rb"))["proxies"][0]
path = f"{folder}/{{proxy['name']}}.sock"
pathlib.Path(path).unlink(missing_ok=True)
listen = f"UNIX-LISTEN:{{path}},fork,unlink-close=0"
relay = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "socat", listen, f"TCP:127.0.0.1:{{proxy['localPort']}}"])
signal.signal(signal.SIGTERM, lambda *_: relay.kill())
while not os.path.exists(path):
    time.sleep(0.01)
print("start proxy success", flush=True)
relay.wait()
"""


class PrimeService:
    """`calls` counts requests by the name of their handler, and `inject` makes the next ones of a name go wrong."""

    def __init__(self, folder):
        self.folder = folder
        self.url = None
        self.machines = {}  # The deleted ones stay, with the status TERMINATED.
        self.tunnels = {}
        self.saved = {}  # each checkpoint's machine
        self.calls = collections.Counter()
        self.batches = collections.defaultdict(list)  # the size of each batched request
        self.provisioning = False  # While true, new machines do not come up.
        self.applies_egress = True
        self._faults = collections.defaultdict(collections.deque)
        self._resumed = asyncio.Event()
        self._numbers = itertools.count(1)
        self._loop = asyncio.new_event_loop()

    @property
    def live(self):
        return [machine for machine in list(self.machines.values()) if machine.status != "TERMINATED"]

    def inject(self, name, *faults):
        """A fault is a status, "stall" (before the work), "late" (after it), or None for a request that goes well."""
        self._faults[name].extend(faults)

    @property
    def unused_faults(self):
        return [name for name, faults in self._faults.items() if faults]

    def resume(self):
        self._loop.call_soon_threadsafe(self._resumed.set)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @contextmanager
    def serving(self):
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        try:
            runner = self.call(self._start())
            try:
                yield
            finally:
                self.call(self._stop(runner))
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    async def _start(self):
        app = web.Application(middlewares=[self._front], client_max_size=2**31)
        gateway = "/gateway/ns/{id}"
        app.add_routes(
            [
                web.post(SANDBOX, self.create),
                web.get(SANDBOX, self.list),
                web.post(f"{SANDBOX}/status:batchGet", self.statuses),
                web.post(f"{SANDBOX}/background-jobs/status:batchGet", self.job_statuses),
                web.post(f"{SANDBOX}/checkpoints:batchGet", self.checkpoints),
                web.get(SANDBOX + "/checkpoints/{checkpoint}", self.get_checkpoint),
                web.delete(SANDBOX + "/checkpoints/{checkpoint}", self.delete_checkpoint),
                web.get(SANDBOX + "/{id}/checkpoints", self.list_checkpoints),
                web.get(SANDBOX + "/{id}", self.get),
                web.delete(SANDBOX + "/{id}", self.delete),
                web.post(SANDBOX + "/{id}/auth", self.auth),
                web.get(SANDBOX + "/{id}/error-context", self.error_context),
                web.get(SANDBOX + "/{id}/egress-policy", self.get_egress),
                web.put(SANDBOX + "/{id}/egress-policy", self.set_egress),
                web.post(SANDBOX + "/{id}/checkpoints", self.checkpoint),
                web.post(gateway + "/command_session.CommandSession/Start", self.execute),
                web.post(gateway + "/upload", self.upload),
                web.get(gateway + "/download", self.download),
                web.post(TUNNEL, self.create_tunnel),
                web.get(TUNNEL, self.list_tunnels),
                web.get(TUNNEL + "/{tunnel}", self.get_tunnel),
                web.delete(TUNNEL + "/{tunnel}", self.delete_tunnel),
            ]
        )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return runner

    async def _stop(self, runner):
        await runner.cleanup()
        await asyncio.gather(*(machine.stop() for machine in self.live))

    @web.middleware
    async def _front(self, request, handler):
        name = request.match_info.handler.__name__
        self.calls[name] += 1
        secret = f"token-{request.match_info['id']}" if request.path.startswith("/gateway") else KEY
        if request.headers.get("Authorization") != f"Bearer {secret}":
            raise web.HTTPUnauthorized
        if "id" in request.match_info and request.match_info["id"] not in self.machines:
            raise web.HTTPNotFound
        fault = self._faults[name].popleft() if self._faults[name] else None
        if isinstance(fault, int):
            return web.json_response({"detail": "injected"}, status=fault)
        if fault == "stall":
            await request.read()
            await self._resumed.wait()
        try:
            reply = await handler(request)
        except ConnectionResetError:  # The client was cancelled.
            return web.Response(status=499)
        if fault == "late":
            await self._resumed.wait()
        return web.json_response(reply) if isinstance(reply, dict) else reply

    def _machine(self, request):
        return self.machines[request.match_info["id"]]

    def _status(self, machine):
        if machine.status == "PROVISIONING" and not self.provisioning:
            machine.status = "RUNNING"
        return machine.status

    def _record(self, machine):
        asked = machine.request
        return {
            "id": machine.id,
            "name": asked["name"],
            "labels": asked["labels"],
            "status": self._status(machine),
            "dockerImage": asked.get("docker_image", "restored"),
            "timeoutMinutes": asked["timeout_minutes"],
            "cpuCores": 1,
            "memoryGB": 1,
            "diskSizeGB": 5,
            "diskMountPath": "/",
            "gpuCount": 0,
            "createdAt": TIME,
            "updatedAt": TIME,
        }

    async def create(self, request):
        asked = await request.json()
        for machine in self.machines.values():
            if machine.request["idempotency_key"] == asked["idempotency_key"]:
                return self._record(machine)
        number = next(self._numbers)
        machine = Machine(f"sb-{number}", asked, self.folder / f"sb-{number}")
        if "checkpoint_id" in asked:
            if asked["checkpoint_id"] not in self.saved:
                raise web.HTTPNotFound(text="no such checkpoint")
            machine.restore(self.folder / asked["checkpoint_id"])
        self.machines[machine.id] = machine
        return self._record(machine)

    async def list(self, request):
        # Any label will do: of the two readings of a filter, this is the one that could sweep a neighbour.
        found = [each for each in self.live if set(request.query.getall("labels")) & set(each.request["labels"])]
        start, size = int(request.query.get("cursor", 0)), int(request.query["per_page"])
        more = start + size < len(found)
        page = [self._record(machine) for machine in found[start : start + size]]
        cursor = str(start + size) if more else None
        return {"sandboxes": page, "page": 1, "perPage": size, "hasNext": more, "next_cursor": cursor}

    async def get(self, request):
        return self._record(self._machine(request))

    async def statuses(self, request):
        machines = [self.machines[each] for each in (await request.json())["sandbox_ids"]]
        self.batches["statuses"].append(len(machines))
        statuses = [{"sandbox_id": each.id, "status": self._status(each), **each.error} for each in machines]
        return {"statuses": statuses, "errors": []}

    async def job_statuses(self, request):
        reply = {"statuses": [], "errors": []}
        jobs = (await request.json())["jobs"]
        self.batches["job_statuses"].append(len(jobs))
        for job in jobs:
            machine = self.machines[job["sandbox_id"]]
            if machine.status != "RUNNING":
                reply["errors"].append({**job, "code": "NOT_RUNNING", "message": "not running"})
                continue
            exit_code = machine.job_exit_code(job["job_id"])
            reply["statuses"].append({**job, "completed": exit_code is not None, "exit_code": exit_code})
        return reply

    async def delete(self, request):
        if self._machine(request).status == "TERMINATED":
            raise web.HTTPNotFound
        await self._machine(request).stop()
        return {}

    async def auth(self, request):
        place = {"gateway_url": f"{self.url}/gateway", "user_ns": "ns", "job_id": request.match_info["id"]}
        return {**place, "token": f"token-{request.match_info['id']}", "expires_at": TIME}

    async def error_context(self, request):
        return {"status": self._machine(request).status, **self._machine(request).error}

    async def get_egress(self, request):
        machine = self._machine(request)
        if self.applies_egress:
            await machine.apply_egress({each["hostname"]: each["socket"] for each in self.tunnels.values()})
        return machine.egress_state()

    async def set_egress(self, request):
        machine = self._machine(request)
        machine.allowlist = (await request.json())["allowlist"]
        machine.generation += 1
        return machine.egress_state()

    async def checkpoint(self, request):
        name = f"ck-{next(self._numbers)}"
        self._machine(request).save(self.folder / name)
        self.saved[name] = request.match_info["id"]
        return _checkpoint(name, "PENDING")

    async def get_checkpoint(self, request):
        if (name := request.match_info["checkpoint"]) not in self.saved:
            raise web.HTTPNotFound
        size = sum(path.lstat().st_size for path in (self.folder / name).rglob("*"))
        return _checkpoint(name, "DURABLE") | {"stored_bytes": size}

    async def list_checkpoints(self, request):
        names = [name for name, machine in self.saved.items() if machine == request.match_info["id"]]
        return {"checkpoints": [_checkpoint(name, "DURABLE") for name in names]}

    async def delete_checkpoint(self, request):
        if not self.saved.pop(name := request.match_info["checkpoint"], None):
            raise web.HTTPNotFound
        shutil.rmtree(self.folder / name)
        return {}

    async def checkpoints(self, request):
        names = (await request.json())["checkpoint_ids"]
        return {"checkpoints": [_checkpoint(name, "DURABLE") for name in names], "errors": []}

    async def execute(self, request):
        command = pb.StartRequest.FromString((await request.read())[5:]).command
        machine = self._machine(request)
        body = _frame(2, b'{"error": {"code": "not_found", "message": "no such sandbox"}}')
        if machine.status == "RUNNING":
            exit_code, stdout, stderr = await machine.run([command.cmd, *command.args], cwd=command.cwd or "/")
        if machine.status == "RUNNING":
            data = [{"data": {"stdout": stdout}}, {"data": {"stderr": stderr}}]
            events = [{"start": {"pid": 1}}, *data, {"end": {"exit_code": exit_code, "exited": True}}]
            frames = [_frame(0, pb.StartResponse(event=event).SerializeToString()) for event in events]
            body = b"".join(frames) + _frame(2, b"{}")
        return web.Response(body=body, content_type="application/connect+proto")

    async def upload(self, request):
        data = (await request.post())["file"].file.read()
        await self._transfer(request, 'cat > "$0"', data)
        return {"success": True, "path": request.query["path"], "size": len(data), "timestamp": TIME}

    async def download(self, request):
        return web.Response(body=await self._transfer(request, 'cat "$0"', b""))

    async def _transfer(self, request, script, data):
        if self._machine(request).status != "RUNNING":
            raise web.HTTPGone(text='{"error": "sandbox_terminated"}')
        exit_code, stdout, _ = await self._machine(request).run(["sh", "-c", script, request.query["path"]], data)
        if exit_code:
            raise web.HTTPNotFound
        return stdout

    async def create_tunnel(self, request):
        name = f"t-{next(self._numbers)}"
        self.tunnels[name] = {
            **await request.json(),
            "tunnel_id": name,
            "hostname": f"{name}.tunnel.test",
            "url": f"http://{name}.tunnel.test",
            "frp_token": "frp",
            "server_host": "127.0.0.1",
            "expires_at": TIME,
            "status": "connected",
            "socket": f"{self.folder}/{name}.sock",
        }
        return self.tunnels[name]

    async def list_tunnels(self, request):
        wanted = set(request.query.getall("labels"))
        return {"tunnels": [each for each in self.tunnels.values() if wanted & set(each["labels"])]}

    async def get_tunnel(self, request):
        return self.tunnels.get(request.match_info["tunnel"]) or web.Response(status=404)

    async def delete_tunnel(self, request):
        return web.Response(status=204 if self.tunnels.pop(request.match_info["tunnel"], None) else 404)


def _frame(flag, message):
    return struct.pack(">BI", flag, len(message)) + message


def _checkpoint(name, state):
    times = {"created_at": TIME, "updated_at": TIME}
    return {"id": name, "sandbox_id": "", "state": state, "depth": 0, "docker_image": "", **times}


@contextmanager
def prime_service():
    """Enter a loopback-only network with a scratch HOME, and point this process and its children at the stand-in."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("bwrap", "socat", "ip"))):
        unavailable("the Prime stand-in needs root, and: apt-get install bubblewrap socat iproute2")
    with loopback_only(), tempfile.TemporaryDirectory(prefix="prime-") as folder, pytest.MonkeyPatch.context() as patch:
        tools = Path(folder, "home/.prime/bin")
        tools.mkdir(parents=True)
        (tools / ".frpc_version").write_text(FRPC_VERSION)
        (tools / "frpc").write_text(FRPC.format(python=sys.executable, folder=folder))
        (tools / "frpc").chmod(0o755)
        service = PrimeService(Path(folder))
        with service.serving():
            for name in [name for name in os.environ if name.startswith("PRIME_")]:
                patch.delenv(name)
            patch.setenv("HOME", f"{folder}/home")
            patch.setenv("PRIME_API_BASE_URL", service.url)
            patch.setenv("PRIME_API_KEY", KEY)
            # Both SDKs default to the hosted service.
            assert is_isolated() and Config().base_url == TunnelClient().base_url == service.url
            yield service


@pytest.fixture
def prime():
    with prime_service() as service:
        yield service
