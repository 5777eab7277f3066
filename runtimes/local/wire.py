"""Messages between a worker and a keeper: one packet each, with descriptors attached."""

import marshal
import os
import socket
from collections.abc import Sequence
from typing import Any

_PACKET = 32 * 1024
_IN_FILE = b"\0"  # No marshalled value starts so.


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    data = marshal.dumps(message)
    if len(data) <= _PACKET:
        socket.send_fds(channel, [data], fds)
        return
    with open(os.memfd_create("message"), "wb") as file:
        file.write(data)
        file.flush()
        socket.send_fds(channel, [_IN_FILE], [*fds, file.fileno()])


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Raises EOFError when the other end has closed."""
    try:
        data, fds, _, _ = socket.recv_fds(channel, _PACKET, 4)
    except ConnectionResetError:  # It closed with a request unread. What it had sent is still there.
        data, fds, _, _ = socket.recv_fds(channel, _PACKET, 4)
    if not data:
        raise EOFError
    for fd in fds:
        os.set_inheritable(fd, False)
    if data == _IN_FILE:
        with open(fds.pop(), "rb") as file:
            file.seek(0)
            data = file.read()
    return marshal.loads(data), fds
