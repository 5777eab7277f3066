import asyncio
from contextvars import ContextVar

import zmq

from rolloutd.system.sockets import Channel


async def test_a_message_is_not_handled_in_the_context_of_whoever_last_sent():
    owner, seen = ContextVar("owner", default="nobody"), asyncio.Queue()
    with zmq.Context() as context, context.socket(zmq.PAIR) as near, context.socket(zmq.PAIR) as far:
        near.bind("inproc://pair")
        far.connect("inproc://pair")
        channel = Channel(near, lambda frames: seen.put_nowait((frames[0].bytes, owner.get())))
        far.send(b"first")
        assert await seen.get() == (b"first", "nobody")

        owner.set("a rollout")
        far.send(b"second")
        channel.send([b"report"])
        assert await seen.get() == (b"second", "nobody")
        channel.close()
        far.close(0)
