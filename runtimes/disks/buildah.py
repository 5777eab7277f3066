"""Building an image with buildah, and keeping its layers as folders that an overlay can stack.

buildah gets a store of its own inside the cache, and only reads the user's. So a killed build leaves nothing elsewhere.
Images share the layers that they have in common.
"""

import asyncio
import functools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from ...protocol.errors import SetupError
from ...system.folders import remove_tree
from ...system.linux import kill_tree
from ..errors import PreparationFailed
from .cache import Disk, DiskCache, Draft, measure
from .images import ImageSource

_STORE = "buildah"
_UNPACK = str(Path(__file__).with_name("unpack.py"))
_LAYER = "layer-"
_OCI_FOLDER = re.compile(r"(?:^\s*FROM\s+(?:--\S+\s+)*|from=)oci:(/[^\s,]+)", re.IGNORECASE | re.MULTILINE)
# The daemon's other variables, with its secrets, stay out of a build.
_PASSED = ("PATH", "HOME", "USER", "XDG_", "CONTAINERS_", "BUILDAH_", "REGISTRY_AUTH_FILE", "DOCKER_", "SSL_CERT_")
_NO_ID_RANGES = (
    ". Without root, `RUN` needs the package uidmap, and ranges for this user in /etc/subuid and /etc/subgid. "
    "Or install runc, and set BUILDAH_ISOLATION=rootless"
)


def check_buildah() -> None:
    if not _find_buildah(os.environ.get("PATH")):
        raise SetupError(
            "an `image` or `dockerfile` on bubblewrap needs buildah, which is not on PATH. Install it "
            "(`sudo apt-get install buildah`, or `sudo dnf install buildah`), or use --runtime container."
        )


async def build(
    source: ImageSource, variables: Mapping[str, str], draft: Draft, cache: DiskCache, owners: Sequence[str], flat: bool
) -> None:
    """Sets the draft's "layers", top first, and its "config". `owners` is for unpack.py. `flat` makes one layer."""
    scratch = draft.folder / "scratch"
    for name in ("empty", "tmp", "image/blobs/sha256"):
        (scratch / name).mkdir(parents=True)
    (scratch / "ignored").write_text(source.ignored, "utf-8")
    env = _environ() | {"TMPDIR": str(scratch / "tmp")}
    store = await cache.obtain(_STORE, draft.held, _nothing)
    # In namespaces of its own, a build's mounts and processes end with it. Making them needs a root, real or mapped.
    buildah = ["buildah", "unshare", "--", "setpriv", "--pdeathsig", "KILL"] * (os.geteuid() != 0)
    buildah += ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    buildah += ["buildah", "--root", str(store.folder / "store"), "--runroot", str(scratch / "run")]
    buildah += await asyncio.to_thread(_storage_options, tuple(_environ().items()))
    tag = f"localhost/rolloutd-build:{draft.key}"
    options = ["--isolation", env.get("BUILDAH_ISOLATION", "chroot"), "--format", "docker", "--tag", tag]
    options += ["--file", str(scratch / "Dockerfile"), "--ignorefile", str(scratch / "ignored"), *["--squash"] * flat]
    options += [f"--build-arg={name}" for name in variables]  # The values stay off the command line.
    context = str(source.context or scratch / "empty")
    async with _using(store):
        dockerfile = await _import_folders(source.dockerfile, buildah, env, draft)
        (scratch / "Dockerfile").write_text(dockerfile, "utf-8")
        await _run("the image's build", [*buildah, "build", *options, context], env | dict(variables), draft)
        blobs = scratch / "image/blobs/sha256"
        with ExitStack() as known:  # buildah does not write a layer whose file is there already.
            for disk in await asyncio.to_thread(cache.disks):
                if "digest" in disk.data and not disk.data["added"] and cache.take(disk.key, known):
                    (blobs / disk.data["digest"]).touch()
            push = ["push", "--quiet", "--disable-compression", "--format", "oci", tag, f"oci:{scratch}/image"]
            await _run("the image's export", [*buildah, *push], env, draft)
            manifest = _blob(blobs, json.loads((scratch / "image/index.json").read_bytes())["manifests"][0])
            config = _blob(blobs, manifest["config"])
            # buildah compresses what it exports, but looks for a layer's file by its uncompressed digest.
            digests = [digest.partition(":")[2] for digest in config["rootfs"]["diff_ids"]]
            draft.data["unpacked"] = 0
            for digest, exported in zip(digests, manifest["layers"], strict=True):
                added = digest == digests[-1] and source.dockerfile.count("\n") > 1
                archive = blobs / exported["digest"].partition(":")[2]
                unpack = functools.partial(_unpack, archive, digest, owners, added, draft)
                layer = await cache.obtain(_LAYER + digest[:20], draft.held, unpack)
                draft.parents.append(layer.key)
                draft.data["unpacked"] += layer.size
        await _run("the image's removal", [*buildah, "rmi", tag], env, draft)
    await asyncio.to_thread(remove_tree, scratch)
    draft.data["layers"] = list(dict.fromkeys(reversed(draft.parents)))  # An overlay takes no folder twice.
    draft.data["config"] = {
        name: config.get("config", {}).get(name) for name in ("Env", "User", "WorkingDir", "Entrypoint")
    }


@asynccontextmanager
async def _using(store: Disk) -> AsyncIterator[None]:
    try:
        with store.changing():  # A buildah that is killed leaves its working container in the store.
            yield
    finally:
        store.size = await asyncio.to_thread(measure, store.folder)
        store.save()


async def _import_folders(dockerfile: str, buildah: list[str], env: dict[str, str], draft: Draft) -> str:
    """Put ids in place of images in OCI folders. buildah names one by its path, and refuses most paths as names."""
    for number, folder in enumerate(set(_OCI_FOLDER.findall(dockerfile))):
        (draft.folder / f"scratch/base{number}").symlink_to(folder)
        said = await _run(f"reading {folder}", [*buildah, "pull", "--quiet", f"oci:base{number}"], env, draft)
        dockerfile = re.sub(rf"oci:{re.escape(folder)}(?![^\s,])", said.split()[-1].decode(), dockerfile)
    return dockerfile


async def _nothing(draft: Draft) -> None:
    pass


async def _unpack(archive: Path, digest: str, owners: Sequence[str], added: bool, image: Draft, layer: Draft) -> None:
    """`added` says that a Dockerfile made the layer, so that no other image is likely to have it."""
    layer.data = {"digest": digest, "added": added}
    argv = [sys.executable, "-I", "-S", _UNPACK, str(archive), str(layer.folder / "root"), *owners]
    await _run("unpacking a layer", argv, {"PATH": os.environ.get("PATH", os.defpath)}, image)


async def _run(what: str, argv: list[str], env: dict[str, str], draft: Draft) -> bytes:
    """Returns the end of the output."""
    said = b""
    process = await asyncio.create_subprocess_exec(
        *("setpriv", "--pdeathsig", "KILL", *argv),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        cwd=draft.folder / "scratch",
        start_new_session=True,
    )
    try:
        while process.stdout and (output := await process.stdout.read(1 << 16)):
            draft.log(output)
            said = (said + output)[-1000:]
        await process.wait()
    finally:
        if process.returncode is None:
            kill_tree(process.pid)
            await process.wait()
    if process.returncode:
        advice = _NO_ID_RANGES if b"error setting supplemental groups list" in said else ""
        raise PreparationFailed(f"{what} ended with status {process.returncode}{advice}")
    return said


def _blob(blobs: Path, descriptor: dict[str, Any]) -> dict[str, Any]:
    return json.loads((blobs / descriptor["digest"].partition(":")[2]).read_bytes())


def _environ() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if name.startswith(_PASSED) or name.lower().endswith("_proxy")
    }


@functools.cache
def _find_buildah(search: str | None) -> str | None:
    return shutil.which("buildah", path=search)


@functools.cache
def _storage_options(environ: tuple[tuple[str, str], ...]) -> list[str]:
    """Use the driver of the user's own store, which Podman shares, and read the images there."""
    alone = ["unshare", "--mount"] * (os.geteuid() == 0)
    asked = subprocess.run([*alone, "buildah", "info"], capture_output=True, env=dict(environ))
    if asked.returncode:  # As in a container, where the default driver cannot work.
        return ["--storage-driver", "vfs"]
    store = json.loads(asked.stdout)["store"]
    driver = store["GraphDriverName"]
    options = [*(store.get("GraphOptions") or ()), f"{driver}.imagestore={store['GraphRoot']}"]
    return ["--storage-driver", driver, *(f"--storage-opt={option}" for option in options)]
