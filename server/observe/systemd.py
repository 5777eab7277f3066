"""Tells systemd how we are, by the protocol of sd_notify(3). Elsewhere this does nothing."""

import contextlib
import os
import socket


class Systemd:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._period = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 4
        self._next_ping = 0.0

    def notify(self, *lines: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
                out.setblocking(False)
                out.sendto("\n".join(lines).encode(), self._address)

    def feed_watchdog(self, now: float) -> None:
        if self._period and now >= self._next_ping:
            self._next_ping = now + self._period
            self.notify("WATCHDOG=1")
