"""The plan of a sandbox with a writable root folder: one that starts from an image or a prepared disk."""

import functools
import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from ..command import CommandDefaults
from ..disks.cache import Disk, Draft
from ..errors import SandboxStartError
from ..local.confine import ETC, UID, WORKDIR
from ..local.identity import IDS
from ..local.root import CACHE, DRAFT
from ..local.runtime import try_plan
from ..spec import MIB, SandboxSpec
from ..users import ROOT, Account, Accounts, UnknownUser
from .plan import (
    BubblewrapOptions,
    host_variables,
    image_arguments,
    make_plan,
    mount_arguments,
    user_for_root,
    view_arguments,
)

log = structlog.get_logger()

SANDBOX_USER = Account("sandbox", UID, UID, home="/tmp")
VENV = "/run/venv"

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OWN_ETC = ETC | {
    "/etc/passwd": f"root:x:0:0::/tmp:/bin/sh\n{ETC['/etc/passwd']}",
    "/etc/group": f"root:x:0:\n{ETC['/etc/group']}",
}


@dataclass(frozen=True, slots=True)
class RootedStart:
    plan: dict[str, Any]
    workdir: str
    variables: dict[str, str]
    defaults: CommandDefaults


def plan_start(
    spec: SandboxSpec,
    options: BubblewrapOptions,
    sockets: Path | None,
    disk: Disk | None,
    draft: Draft | None,
    overlay: str | None,
) -> RootedStart:
    data = disk.data if disk else {}
    config = data.get("config")  # None without an image: the host's system is then shown on top of the disk.
    own = config if config and spec.uses_image_defaults else {}
    workdir = spec.workdir or (own.get("WorkingDir") or "/" if own else WORKDIR)
    accounts = Accounts(*data.get("accounts", (_OWN_ETC["/etc/passwd"], _OWN_ETC["/etc/group"])))
    try:
        name = spec.user or own.get("User")
        user = accounts.find(name) if name else ROOT if config else SANDBOX_USER
    except UnknownUser as error:
        raise SandboxStartError(f"{error}. Add the user to the image", retryable=False) from None

    if config:
        view = mount_arguments(spec, sockets)
        variables = {"PATH": _USUAL_PATH, **user.variables, **dict(each.split("=", 1) for each in config["Env"] or ())}
        files = {"/etc/hosts": ETC["/etc/hosts"], "/etc/resolv.conf": ""}
        if spec.network == "open":
            files = {path: _host_file(path) for path in files}
    else:
        view = view_arguments(spec, options.venv, sockets)
        variables = host_variables(options.venv) | user.variables
        if spec.setup:
            variables |= {"PATH": f"{VENV}/bin:{variables['PATH']}", "VIRTUAL_ENV": VENV}
        files = _OWN_ETC
    plan = make_plan(spec, options, [*image_arguments(), *view] if config else view)
    shown = ["--ro-bind", str(disk.folder.parent), CACHE] if disk else []
    shown += ["--bind", str(draft.folder), DRAFT] if draft else []
    plan["bwrap"][1:1] = shown
    plan["inside"] = user.uid, user.gid
    user_on_host = plan["user"]
    if first := config and _first_id(options):
        plan |= {"first_id": first, "owner": (first, first)}
        user_on_host = first + user.uid, first + user.gid
    if disk and not overlay:
        plan["disk"] += disk.size if disk.key in data["layers"] else data["unpacked"]
    plan["root"] = {
        "layers": [f"{key}/root" for key in data.get("layers", ())],
        "overlay": overlay,
        "draft": draft is not None,
        "owner": plan["owner"],
        "user": user_on_host,
        "workdir": workdir,
        "files": files,
        "links": {view[at + 2]: view[at + 1] for at, word in enumerate(view) if word == "--symlink"},
        "shown": ["/proc", "/dev", *(view[at + 2] for at, word in enumerate(view) if word == "--ro-bind")],
    }
    defaults = CommandDefaults({}, user, accounts, bool(first), tuple(own.get("Entrypoint") or ()))
    return RootedStart(plan, workdir, variables, defaults)


def layer_owners(options: BubblewrapOptions) -> list[str]:
    """Who owns an image's files on the host, as unpack.py takes it."""
    if first := _first_id(options):
        return ["shift", str(first), str(first)]
    user = user_for_root(options.user)
    return ["one", *map(str, user)] if user else ["own", "0", "0"]


def note_accounts(draft: Draft) -> None:
    """Keep the disk's lists of users and groups in its record, so that a sandbox's start need not look for them."""
    roots = [(draft.folder if key == draft.key else draft.folder.parent / key) / "root" for key in draft.data["layers"]]
    draft.data["accounts"] = [_top_file(roots, name) for name in ("passwd", "group")]


def try_overlay(options: BubblewrapOptions, cache_dir: Path) -> str | None:
    """The options with which an overlay works here, in memory and in the cache. None if it does not."""
    if not options.overlay:
        return None
    owner = user_for_root(options.user)
    overlay = "redirect_dir=on,metacopy=off,index=off" if owner else "userxattr"
    with tempfile.TemporaryDirectory(dir=cache_dir, prefix="probe-") as folder:
        disk, draft = Disk("a", Path(folder, "a"), {"layers": ["a"]}), Draft("b", Path(folder, "b"))
        for made in (draft.folder, disk.folder, disk.folder / "root", disk.folder / "root/d", disk.folder / "root/d/e"):
            made.mkdir()
            os.chown(made, *owner or (-1, -1))
        for target in (None, draft):
            start = plan_start(SandboxSpec(), options, None, disk, target, overlay)
            # This fails where the file system below cannot mark a folder as replaced.
            if fault := try_plan(start.plan, ("sh", "-c", "rm -r /d && mkdir /d && ! [ -e /d/e ]"), start.variables):
                log.warning("overlays do not work here, so each sandbox gets a copy of its disk", cause=fault)
                return None
    return overlay


def _first_id(options: BubblewrapOptions) -> int | None:
    """None if the daemon has no ids to give out."""
    return options.first_id if os.geteuid() == 0 and _has_ids(options.first_id) else None


@functools.cache
def _has_ids(first: int) -> bool:
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(start <= first and first + IDS <= start + count for start, _, count in ranges)


def _host_file(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _top_file(roots: list[Path], name: str) -> str:
    for root in roots:
        path = root / "etc" / name
        if not path.parent.is_symlink() and os.path.lexists(path):  # A link would lead to the host's files.
            if not stat.S_ISREG(path.lstat().st_mode):
                break
            with open(path, errors="replace") as file:
                return file.read(MIB)
    return ""
