"""CURVE keys: one file for the daemon, and one for each holder that it admits."""

import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import tomli_w
import zmq

from ...protocol.errors import SetupError
from ...protocol.keys import is_key, parse_key_file

SERVER_FILE = "server.key"
_SERVER_NOTE = "# The daemon's keys. To shut a holder out, delete its line and run `rolloutd reload`.\n"


class Role(StrEnum):
    CLIENT = "client"
    OPERATOR = "operator"  # May also drain and reload, and join workers.
    WORKER = "worker"


@dataclass(frozen=True, slots=True, repr=False)
class ServerKeys:
    public_key: str
    secret_key: str
    roles: dict[str, Role]  # By public key.

    @classmethod
    def read(cls, path: str | Path) -> "ServerKeys":
        """`path` is server.key, or the folder that holds it."""
        file = Path(path, SERVER_FILE) if Path(path).is_dir() else Path(path)
        try:
            data = parse_key_file(file.read_bytes(), file)
            roles = {key: role for role in Role for key in data.get(f"{role}s", {}).values()}
            if "server_key" not in data and all(map(is_key, (data["public_key"], data["secret_key"], *roles))):
                return cls(data["public_key"], data["secret_key"], roles)
        except OSError as error:
            raise SetupError(f"cannot read {file}: {error.strerror}. Make keys with `rolloutd keygen`.") from None
        except (KeyError, AttributeError, TypeError):
            pass
        raise SetupError(f"{file} is not a daemon's keys. Use {SERVER_FILE} from `rolloutd keygen`.")


def new_pair() -> dict[str, str]:
    public, secret = zmq.curve_keypair()
    return {"public_key": public.decode(), "secret_key": secret.decode()}


def make_keys(folder: Path, holders: dict[str, Role]) -> list[Path]:
    """Add a key for each holder, and the daemon's own if it has none. Nothing is ever overwritten."""
    server_file = folder / SERVER_FILE
    files = {name: folder / f"{name}.key" for name in holders}
    for name, file in files.items():
        if not re.fullmatch(r"\w[\w.-]{0,63}", name) or file == server_file:
            raise SetupError(f"{name!r} cannot name a key. Use letters, digits, dots and dashes, and not `server`.")
        if file.exists():
            raise SetupError(
                f"{file} exists, and is left as it is. To add a key, run: rolloutd keygen {folder} --add NAME"
            )
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        server: dict[str, Any] = new_pair()
        if server_file.exists():
            ServerKeys.read(server_file)  # For its errors.
            server = parse_key_file(server_file.read_bytes(), server_file)
        for name, role in holders.items():
            if any(name in server.get(f"{other}s", {}) for other in Role):
                raise SetupError(f"{server_file} already lists {name}. Choose another name, or delete that line.")
            pair = new_pair()
            server.setdefault(f"{role}s", {})[name] = pair["public_key"]
            _write(files[name], f"# A secret: the key of one {role}.\n", pair | {"server_key": server["public_key"]})
        _write(server_file, _SERVER_NOTE, server)
    except OSError as error:
        raise SetupError(f"cannot write keys to {folder}: {error.strerror}") from None
    return [server_file, *files.values()]


def _write(file: Path, note: str, keys: dict[str, Any]) -> None:
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    with open(draft, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
        out.write(note + tomli_w.dumps(keys))
        out.flush()
        os.fsync(out.fileno())
    if file.exists():  # The daemon's user must still be able to read it.
        before = file.stat()
        os.chown(draft, before.st_uid, before.st_gid)
        draft.chmod(before.st_mode)
    draft.replace(file)
