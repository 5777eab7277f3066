"""The registry logins of the daemon's user. An engine keeps none: its client sends them with each pull or build."""

import base64
import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...protocol.text import decode_text
from ..errors import SandboxStartError

HUB = "docker.io"
HUB_KEY = "https://index.docker.io/v1/"  # Docker's own name for it
_HELPER_TIMEOUT = 60

Login = dict[str, str]


def find_logins(wanted: Callable[[str], bool]) -> dict[str, Login]:
    """The logins, by host, for the registries that are wanted. It blocks."""
    logins: dict[str, Login] = {}
    for path in _files():
        if not os.access(path, os.R_OK):
            continue
        try:
            config = json.loads(decode_text(path.read_bytes())[0].strip() or "{}")
            entries, helpers = config.get("auths") or {}, config.get("credHelpers") or {}
            for key in [*helpers, *entries]:
                if (host := _host(key)) not in logins and wanted(host):
                    helper = helpers.get(key) or config.get("credsStore")
                    if login := (helper and _ask(helper, key)) or _stored(entries.get(key) or {}):
                        logins[host] = login | {"serveraddress": HUB_KEY if host == HUB else host}
        except (ValueError, AttributeError, TypeError, KeyError):  # The error's text could quote a password.
            raise SandboxStartError(f"{path} is not a file of logins. Log in again", retryable=False) from None
    return logins


def _files() -> list[Path]:
    """Podman's and buildah's, and then Docker's."""
    variables, home = os.environ, Path.home()
    session = variables.get("XDG_RUNTIME_DIR")
    own = f"{session}/containers/auth.json" if session else f"/run/containers/{os.getuid()}/auth.json"
    return [
        Path(variables.get("REGISTRY_AUTH_FILE") or own),
        Path(variables.get("XDG_CONFIG_HOME") or home / ".config", "containers", "auth.json"),
        Path(variables.get("DOCKER_CONFIG") or home / ".docker", "config.json"),
    ]


def _host(key: str) -> str:
    host = key.rpartition("://")[2].partition("/")[0]
    return HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def _stored(entry: dict[str, Any]) -> Login | None:
    if entry.get("identitytoken"):
        return {"identitytoken": entry["identitytoken"]}
    user, _, password = base64.b64decode(entry.get("auth") or "").decode().partition(":")
    return {"username": user, "password": password} if user else None


def _ask(helper: str, key: str) -> Login | None:
    """None if the helper is missing or has no login, since a public image needs none."""
    try:
        argv = [f"docker-credential-{helper}", "get"]
        said = subprocess.run(argv, input=key.encode(), capture_output=True, timeout=_HELPER_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    answer = json.loads(said.stdout)
    if answer["Username"] == "<token>":
        return {"identitytoken": answer["Secret"]}
    return {"username": answer["Username"], "password": answer["Secret"]}
