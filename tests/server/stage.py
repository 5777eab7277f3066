"""Holds the puppet's rollouts at a gate, and speaks the wire with no client."""

import asyncio
import contextlib
from pathlib import Path

import msgpack
import zmq

from rolloutd.clients import Model
from tests.daemon import eventually

PUPPET = str(Path(__file__).with_name("puppet.py"))
TOY = Model("toy")


class Stage:
    def __init__(self, folder):
        self._gate, self._starts = folder / "gate", folder / "starts"
        self._starts.touch()

    def task(self, **fields):
        return {"gate": str(self._gate), "starts": str(self._starts)} | fields

    def start(self, client, n=None, options=None, **fields):
        task, options = self.task(**fields), {"model": TOY} | (options or {})
        return asyncio.create_task(client.run_group(task, n, **options) if n else client.run_rollout(task, **options))

    def pids(self):
        return [int(line) for line in self._starts.read_text().split()]

    async def started(self, count):
        await eventually(lambda: len(self.pids()) >= count)
        return self.pids()

    def open(self):
        self._gate.touch()


def request(request_id, method="run_rollout", fields=None, **header):
    payload = {"model": {"name": "toy"}} | ({} if fields is None else {"task": fields})
    return [b"rolloutd/1", msgpack.packb({"id": request_id, "method": method} | header), msgpack.packb(payload)]


@contextlib.contextmanager
def dealer(address, **options):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        for name, value in ({"linger": 0, "rcvtimeo": 60_000, "sndhwm": 0} | options).items():
            setattr(socket, name, value)
        socket.connect(address)
        yield socket


def receive(socket):
    while True:
        signature, header, payload = socket.recv_multipart()
        assert signature == b"rolloutd/1"
        header = msgpack.unpackb(header)
        if header["kind"] != "probe":
            return header["id"], header["kind"], msgpack.unpackb(payload) if payload else None
