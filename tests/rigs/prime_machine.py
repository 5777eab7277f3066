"""The Prime stand-in's virtual machine: a bubblewrap sandbox with a disk of its own, no network, and no privileges."""

import asyncio
import functools
import json
import os
import shutil
import signal
import subprocess
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from pathlib import Path

USER = "1500000000"  # The host's id for the machine's root. Its other users follow.
ENVIRON = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin", "HOME": "/root"}


@functools.cache
def _users():
    """A descriptor of the user namespace that the machines' commands run in."""
    with subprocess.Popen(["unshare", "--user", "sh", "-c", "echo; read _"], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {USER} 65536")
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


class Machine:
    def __init__(self, name, request, disk):
        self.id = name
        self.request = request
        self.disk = disk
        self.status = "PROVISIONING"
        self.error = {}
        self.allowlist = request.get("network_allowlist")
        self.generation, self.applied_generation = 1, 0
        self.commands = []
        self._boot = None
        self._relays = {}

    def save(self, folder):
        subprocess.run(["cp", "-a", self.disk, folder], check=True)

    def restore(self, folder):
        subprocess.run(["cp", "-a", folder, self.disk], check=True)

    def job_exit_code(self, job):
        with suppress(OSError, ValueError):
            return int((self.disk / f"tmp/job_{job}.exit").read_text())

    def egress_state(self):
        generations = {"generation": self.generation, "applied_generation": self.applied_generation}
        applied = self.generation == self.applied_generation
        return {"policy": {"allowlist": self.allowlist}, "applied": applied, **generations}

    async def apply_egress(self, sockets):
        """Open a way to each allowed host that is a tunnel. There is nothing else to reach."""
        for host in set(self.allowlist or ()) & sockets.keys() - self._relays.keys():
            address = f"127.0.0.{len(self._relays) + 2}"
            enter = ["nsenter", "-t", str((await self._booted())[1]), "--net"]
            relay = ["socat", f"TCP-LISTEN:80,bind={address},fork", f"UNIX-CONNECT:{sockets[host]}"]
            self._relays[host] = await asyncio.create_subprocess_exec(*enter, *relay, start_new_session=True)
            listening = "until grep -q ':0050 00000000:0000 0A' /proc/net/tcp; do sleep 0.01; done"
            await self.run(["sh", "-c", f"echo {address} {host} >> /etc/hosts; {listening}"])
        self.applied_generation = self.generation

    async def run(self, argv, stdin=b"", cwd="/"):
        self.commands.append(argv)
        enter = ["nsenter", "-t", str((await self._booted())[1]), "-m", "-p", "-n", "-i", "-r", f"--wdns={cwd}"]
        limits = ["prlimit", "--nproc=4096", f"--data={int(self.request['memory_gb'] * 2**30)}"]
        as_root = [f"--user=/proc/{os.getpid()}/fd/{_users()}", "-S", "0", "-G", "0"]
        process = await asyncio.create_subprocess_exec(
            *enter, *as_root, *limits, *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=ENVIRON
        )
        stdout, stderr = await process.communicate(stdin)
        return process.returncode, stdout, stderr

    async def stop(self):
        self.status = "TERMINATED"
        for relay in self._relays.values():
            os.killpg(relay.pid, signal.SIGKILL)
            await relay.wait()
        if self._boot:
            bwrap, init = await self._boot
            os.kill(init, signal.SIGKILL)
            await bwrap.wait()
        shutil.rmtree(self.disk, ignore_errors=True)

    def _booted(self):
        self._boot = self._boot or asyncio.create_task(self._start())
        return asyncio.shield(self._boot)

    async def _start(self):
        for folder in ("", "tmp", "etc", "root"):
            (self.disk / folder).mkdir(exist_ok=True)
            os.chown(self.disk / folder, int(USER), int(USER))
        (self.disk / "tmp").chmod(0o1777)
        bwrap = await asyncio.create_subprocess_exec(
            *("bwrap", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent", "--info-fd", "2"),
            *("--bind", self.disk, "/", "--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev"),
            *(word for name in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")),
            *("sh", "-c", "echo up; exec sleep infinity"),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            env=ENVIRON,
        )
        assert await bwrap.stdout.readline() == b"up\n", await bwrap.stderr.read()
        return bwrap, json.loads(await bwrap.stderr.readuntil(b"}"))["child-pid"]
