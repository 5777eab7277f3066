"""The users of a sandbox, as its /etc/passwd and /etc/group list them."""

from dataclasses import dataclass

MAX_ID = 65535


class UnknownUser(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = "/"

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name}


ROOT = Account("root", 0, 0, home="/root")


class Accounts:
    def __init__(self, passwd: str, group: str) -> None:
        self._users = [row for row in _rows(passwd, 7) if _is_id(row[2]) and _is_id(row[3])]
        self._groups = [row for row in _rows(group, 4) if _is_id(row[2])]

    def has(self, user: str) -> bool:
        return self._row(user.partition(":")[0]) is not None

    def find(self, user: str) -> Account:
        """`user` is as in a Dockerfile: a name or a number, and optionally a colon and a group."""
        name, _, group = user.partition(":")
        if row := self._row(name):
            name, uid, gid, home = row[0], int(row[2]), int(row[3]), row[5] or "/"
        elif name in ("root", "0"):
            name, uid, gid, home = ROOT.name, 0, 0, ROOT.home
        elif _is_id(name):
            uid, gid, home = int(name), 0, "/"
        else:
            raise UnknownUser(f"the sandbox's /etc/passwd has no user {name!r}")
        if not group:
            further = [int(row[2]) for row in self._groups if name in row[3].split(",")]
            return Account(name, uid, gid, tuple(further[:1000]), home)
        if not _is_id(number := next((row[2] for row in self._groups if row[0] == group), group)):
            raise UnknownUser(f"the sandbox's /etc/group has no group {group!r}")
        return Account(name, uid, int(number), (), home)

    def _row(self, user: str) -> list[str] | None:
        return next((row for row in self._users if user in (row[0], row[2])), None)


def _rows(text: str, fields: int) -> list[list[str]]:
    return [row for line in text.replace("\0", "").splitlines() if len(row := line.split(":")) == fields]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 6 and int(text) <= MAX_ID
