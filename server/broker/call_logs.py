"""The answered model calls of running requests, kept as bytes for a rerun after a worker's death."""

from dataclasses import dataclass, field

from ..observe.logs import Throttle

_ENTRY_OVERHEAD = 64


@dataclass(slots=True)
class RequestLog:
    entries: dict[int, list[bytes]] = field(default_factory=dict)  # By member.
    full: set[int] = field(default_factory=set)  # An entry builds on the one before, so none may follow a gap.
    size: int = 0
    oldest_version: int | None = None  # Among the tokens sampled so far.


class CallLogs:
    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._throttle = Throttle(lines=1, seconds=60)

    def add(self, log: RequestLog, member: int, entry: bytes, version: int | None) -> None:
        if version is not None and (log.oldest_version is None or version < log.oldest_version):
            log.oldest_version = version
        if not entry or member in log.full:
            return
        if (size := len(entry) + _ENTRY_OVERHEAD) > self._room:
            log.full.add(member)
            self._throttle.warning("max_replay_bytes is reached, so a worker's death would lose model calls. Raise it.")
            return
        log.entries.setdefault(member, []).append(entry)
        log.size += size
        self._room -= size

    def free(self, log: RequestLog) -> None:
        self._room += log.size
        log.entries, log.size = {}, 0
