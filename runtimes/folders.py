"""Copying folders into and out of a sandbox, as tar archives. The sandbox needs `sh` and `tar`."""

import asyncio
import errno
import io
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from .process import RunResult, StreamedProcess

TIMEOUT = 900
UNPACK = ("sh", "-c", 'export LC_ALL=C; mkdir -p "$1" && exec tar -xpof - -C "$1"', "sh")
# A folder's members are named ./PATH. A lone file is the only member, and has no folder before it.
PACK = (
    "sh",
    "-c",
    'export LC_ALL=C; if [ -d "$1" ]; then exec tar -cf - -C "$1" .; fi; exec tar -chf - -C "${1%/*}/" -- "${1##*/}"',
    "sh",
)

_PART = 64 << 20  # An archive is sent once it passes this size, which bounds the worker's memory.
_MAX_MEMBERS = 1_000_000
_ARCHIVES_FAULTS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.EMLINK)

T = TypeVar("T")


def walk(source: Path, enters: Callable[[Path], bool] = bool) -> Iterator[Path]:
    """The folders, files and links below a folder, in a fixed order. Links are not followed."""
    pending = sorted(source.iterdir(), reverse=True)  # No recursion: a model can nest folders past its limit.
    while pending:
        if (path := pending.pop()).is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield path
            if enters(path):
                pending += sorted(path.iterdir(), reverse=True)


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """A cancel waits for the work to end, or it would go on writing in a folder that its caller has removed."""
    task = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def pack(source: Path, file_name: str) -> Iterator[bytes]:
    """Archives that together hold a folder's contents, or one file as `file_name`."""
    if source.is_dir():
        members = ((path, str(path.relative_to(source))) for path in walk(source))
    else:
        members = iter([(source.resolve(), file_name or source.name)])
    more = True
    while more:
        buffer, more = io.BytesIO(), False
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path, name in members:
                archive.add(path, name, recursive=False, filter=_writable)
                if more := buffer.tell() > _PART:
                    break
        yield buffer.getvalue()


def check(done: RunResult, path: str) -> None:
    """Raise the OSError that tar's complaint stands for."""
    if done.exit_code:
        said = done.stderr.strip()[:500] or f"tar ended with status {done.exit_code}"
        number = next((number for number in errno.errorcode if f": {os.strerror(number)}" in said), errno.EINVAL)
        raise OSError(number, said, path)


async def collect(process: StreamedProcess, path: str, limit: int) -> io.BytesIO:
    """The archive that PACK prints."""
    archive = io.BytesIO()
    try:
        async with asyncio.timeout(TIMEOUT):
            async for chunk in process:
                if archive.write(chunk) and archive.tell() > limit:
                    raise OSError(errno.EFBIG, "It is over the limit of 1 GiB", path)
            done = await process.wait()
    except TimeoutError:  # The model can make tar hang. If the sandbox is stuck, the kill that follows raises.
        raise OSError(errno.ETIME, f"It did not arrive within {TIMEOUT} s", path) from None
    if done.exit_code != 1 or "changed as we read it" not in done.stderr:  # A log may be growing.
        check(done, path)
    archive.seek(0)
    return archive


def unpack(archive: io.BytesIO, target: Path, limit: int) -> str | None:
    """Returns what is wrong with the archive, which the model may have made.

    Devices, FIFOs and links that lead out of `target` are left out.
    """
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            members, sizes = [], dict[str, int]()
            for member in tar:
                members.append(member)
                sizes[member.name] = sizes.get(member.linkname, 0) if member.islnk() else member.size
                limit -= sizes[member.name]
                if limit < 0 or len(members) > _MAX_MEMBERS:
                    return "It is over the limit of 1 GiB, or of a million files"
            if members and members[0].name != ".":
                if not members[0].isfile():
                    return "Not a regular file"
                members, target = [members[0].replace(name=target.name)], target.parent
            target.mkdir(parents=True, exist_ok=True)
            _extract(tar, members, target.resolve())
    except (tarfile.TarError, ValueError, OverflowError, KeyError, RecursionError) as error:
        return f"Its archive cannot be unpacked: {error}"
    except OSError as error:
        if error.errno not in _ARCHIVES_FAULTS:
            raise
        return f"Its archive cannot be unpacked: {error.strerror}"
    return None


def _extract(tar: tarfile.TarFile, members: list[tarfile.TarInfo], root: Path) -> None:
    """Links are made here. Where tarfile cannot make one, it extracts the member that it names, with no check."""
    made = {"": tarfile.DIRTYPE, ".": tarfile.DIRTYPE}
    for member in members:
        name, other = os.path.normpath(member.name), os.path.normpath(member.linkname)
        if name in made or made.get(os.path.dirname(name)) != tarfile.DIRTYPE:  # So nothing is written through a link.
            continue
        if member.isfile() or member.isdir():
            tar.extract(member, root, filter="data")
            made[name] = tarfile.DIRTYPE if member.isdir() else tarfile.REGTYPE
        elif member.islnk() and made.get(other) == tarfile.REGTYPE:
            (root / name).unlink(missing_ok=True)
            (root / name).hardlink_to(root / other)
            made[name] = tarfile.REGTYPE
        elif member.issym() and _stays_inside(member.linkname, name.count("/")):
            (root / name).unlink(missing_ok=True)
            (root / name).symlink_to(member.linkname)
            made[name] = tarfile.SYMTYPE


def _stays_inside(link: str, depth: int) -> bool:
    """With `..` only at its start, a link's end does not depend on other links."""
    steps = link.split("/")
    ups = steps.count("..")
    return bool(steps[0]) and ups <= depth and steps[:ups] == [".."] * ups


def _writable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """A later archive may add to a folder, and the sandbox's user is to own all."""
    member.mode |= 0o700 if member.isdir() else 0o600
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
