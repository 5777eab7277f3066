"""A stock client's socket, worked by hand."""

import json
import uuid
from contextlib import contextmanager

import msgpack
import zmq

from tests.shared_data import shared


def recorded(release, name):
    """The messages of one recorded exchange, each as its frames, with the last decoded."""
    exchanges = json.loads(shared(f"data/wire/verifiers-{release}.json").read_text())["exchanges"]
    return [message["frames"] for message in next(e for e in exchanges if e["name"] == name)["messages"]]


class Dealer:
    def __init__(self, socket):
        self.socket = socket

    def send(self, method, body, request_id=None):
        request_id = request_id or uuid.uuid4().hex.encode()
        self.socket.send_multipart([request_id, method, msgpack.packb(body)])
        return request_id

    def receive(self):
        """The frames of the next message, with the last decoded as strictly as a stock client does."""
        assert self.socket.poll(60_000), "no answer"
        *frames, body = self.socket.recv_multipart()
        return [*frames, msgpack.unpackb(body)]

    def ask(self, method, body):
        request_id = self.send(method, body)
        while (frames := self.receive())[0] != request_id or frames[1] == b"delta":
            pass
        return frames[-1]


@contextmanager
def dealer(address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = socket.sndhwm = socket.rcvhwm = 0
        socket.connect(address)
        yield Dealer(socket)
