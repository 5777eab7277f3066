"""Runs inside a sandbox with no network, and carries a loopback port to the proxy's Unix socket.

Its source is given to the sandbox's own python3, so it imports little and suits old versions. It prints the port,
and goes on in the background.
"""

import os
import select
import socket
import sys

MAX_SOCKETS = 1000  # select takes no descriptor past 1023. Further connections wait.


def relay(listener: socket.socket, path: str) -> None:
    peer = {}
    unsent = {}  # By receiver. Its sender is not read meanwhile, so a slow reader slows the source.

    def connect() -> None:
        inside, outside = listener.accept()[0], socket.socket(socket.AF_UNIX)
        peer[inside], peer[outside] = outside, inside
        inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            outside.connect(path)
        except OSError:
            return close(inside)
        inside.setblocking(False)
        return outside.setblocking(False)

    def close(end: socket.socket) -> None:
        for each in (end, peer[end]):
            del peer[each]
            unsent.pop(each, None)
            each.close()

    def move(end: socket.socket, writable: bool) -> None:
        if writable:
            data = unsent.pop(end)
            rest = data[end.send(data) :]
            if rest:
                unsent[end] = rest
        else:
            unsent[peer[end]] = end.recv(65536)
            if not unsent[peer[end]]:
                close(end)

    while True:
        readers = [end for end in peer if peer[end] not in unsent]
        if len(peer) < MAX_SOCKETS:
            readers.append(listener)
        readable, writable, _ = select.select(readers, unsent, [])
        for ready, is_write in ((writable, True), (readable, False)):
            for end in ready:
                if end is listener:
                    connect()
                elif end in peer:
                    try:
                        move(end, is_write)
                    except OSError:
                        close(end)


def main() -> None:
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    print(listener.getsockname()[1], flush=True)
    if os.fork() == 0:
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        relay(listener, sys.argv[1])


if __name__ == "__main__":
    main()
