"""The parts around a broker that is measured alone.

proxy FRONT BACK              libzmq's own proxy, in C
echo BACK REPLY_BYTES         a worker for that proxy
worker LINK REPLY_BYTES INFO  a worker for rolloutd's broker; INFO is the environment's, in JSON
"""

import os
import sys

import msgspec
import zmq

from rolloutd.protocol import EnvInfo, link
from rolloutd.protocol.frames import reply_frames

HEALTHY = msgspec.msgpack.encode({"success": True})
context = zmq.Context()


def proxy(front: str, back: str) -> None:
    clients, workers = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    clients.bind(front)
    workers.bind(back)
    zmq.proxy(clients, workers)


def echo(back: str, size: str) -> None:
    socket, body = context.socket(zmq.DEALER), bytes(int(size))
    socket.connect(back)
    while True:
        client, request_id, method, _ = socket.recv_multipart()
        socket.send_multipart([client, request_id, b"reply", HEALTHY if method == b"health" else body], copy=False)


def worker(address: str, size: str, info: str) -> None:
    socket, body = context.socket(zmq.DEALER), bytes(int(size))
    socket.connect(address)
    env = msgspec.json.decode(info, type=EnvInfo)
    encode, decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(link.Order).decode
    hello = link.Hello(f"{os.getpid():08x}-w1", env.name, os.getpid(), "localhost", env.fingerprints)
    socket.send_multipart([link.LINK, encode(hello)])
    while isinstance(order := decode(socket.recv_multipart()[0]), link.Run):
        *head, payload = reply_frames(order.header.id, "ok", body)
        socket.send_multipart([link.LINK, encode(link.Done(order.attempt, head=tuple(head))), payload], copy=False)


if __name__ == "__main__":
    {"proxy": proxy, "echo": echo, "worker": worker}[sys.argv[1]](*sys.argv[2:])
