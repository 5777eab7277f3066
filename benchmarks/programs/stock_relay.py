"""verifiers 0.4's broker, with two workers that only echo. Usage: ADDRESS REPLY_BYTES"""

import asyncio
import sys

import zmq


def echo(address: str, size: int, **_: object) -> None:
    socket, body = zmq.Context().socket(zmq.ROUTER), bytes(size)
    socket.bind(address)
    while True:
        broker, request_id, *_rest = socket.recv_multipart()
        socket.send_multipart([broker, request_id, b"reply", body], copy=False)


if __name__ == "__main__":
    from verifiers.v1.serve import pool

    pool.serve_env = echo
    asyncio.run(pool.EnvServerPool({"size": int(sys.argv[2])}, 2, sys.argv[1], elastic=False).run())
