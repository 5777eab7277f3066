"""A command for a sandbox: checking a caller's arguments, and adding the sandbox's defaults."""

import errno
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .errors import SandboxUnsupported
from .users import Account, Accounts

Argv = Sequence[str | os.PathLike[str]] | str
SandboxPath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Command:
    """A checked command, as a runtime gets it."""

    argv: tuple[str, ...]
    env: Mapping[str, str]  # on top of the sandbox's own variables
    cwd: str  # absolute
    stdin: bytes  # followed by end of file
    max_output: int  # bytes kept of each stream
    user: Account | None = None  # Set only for a runtime that said it can switch users.


@dataclass(slots=True)
class CommandDefaults:
    """What the spec and the image set for every command."""

    env: dict[str, str] = field(default_factory=dict)
    user: Account | None = None  # None: the runtime's own choice
    accounts: Accounts | None = None  # Read from the sandbox when a user is first named.
    switches_users: bool = False  # Whether the runtime honours `Command.user`.
    entrypoint: tuple[str, ...] = ()  # The image's. No runtime runs it.

    def command(self, argv: Argv, env: Mapping[str, str] | None, cwd: str, stdin: bytes | str, limit: int) -> Command:
        words = ("sh", "-c", argv) if isinstance(argv, str) else argv
        if not words:
            raise ValueError("the command is empty")
        for name, value in (env or {}).items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise ValueError(f"variable {name!r} needs a name without '=' and a string value without NUL")
        return Command(
            argv=tuple(_encodable(os.fspath(word)) for word in words),
            env={_encodable(name): _encodable(value) for name, value in {**self.env, **(env or {})}.items()},
            cwd=cwd,
            stdin=to_bytes(stdin),
            max_output=limit,
            user=self.user if self.switches_users else None,
        )

    def as_user(self, command: Command, user: str, account: Account, env: Mapping[str, str] | None) -> Command:
        """The command, run as `account`. `user` and `env` are as the caller gave them."""
        if self.user and self.user.uid == account.uid and ":" not in user:
            return command
        if not self.switches_users:
            raise SandboxUnsupported(
                f"this sandbox has one user, and cannot run a command as {user!r}. That needs --runtime container, "
                "or an image on bubblewrap under a root daemon"
            )
        own = {name: value for name, value in account.variables.items() if name not in (env or ())}
        return replace(command, user=account, env={**command.env, **own})


def absolute(workdir: str, path: SandboxPath) -> str:
    if "\0" in (path := os.fspath(path)):
        raise OSError(errno.EINVAL, "A path cannot hold a NUL character", path)
    return posixpath.join(workdir, _encodable(path))


def to_bytes(data: bytes | str) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else data


def _encodable(text: str) -> str:
    """Model text holds lone surrogates, which no runtime can pass on."""
    return text if text.isascii() else text.encode(errors="replace").decode()
