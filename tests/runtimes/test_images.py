"""Dockerfiles and images, on bubblewrap with buildah, on Podman and on Docker."""
# ruff: noqa: F401, F811

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest

from rolloutd.runtimes import Owner, RunResult, SandboxError, SandboxSpec
from rolloutd.runtimes.conformance import until
from rolloutd.runtimes.errors import PreparationFailed
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.settings import RuntimeSettings
from tests.daemon import CLI, alive, eventually
from tests.rigs import registry
from tests.rigs.docker import docker
from tests.rigs.images import small_image
from tests.rigs.netns import netns
from tests.rigs.podman import Podman, podman
from tests.runtimes.local import need_bubblewrap
from tests.runtimes.remote import clear_cache, container_settings

pytestmark = pytest.mark.rig
slow = pytest.mark.slow


def on(*engines, by_hand=()):
    marked = [pytest.param(engine, marks=slow) for engine in by_hand]
    return pytest.mark.parametrize("engine", [*engines, *marked], indirect=True)


@pytest.fixture
def engine(request):
    """None for bubblewrap."""
    return None if request.param == "bubblewrap" else request.getfixturevalue(request.param)


@pytest.fixture
def settings(engine, tmp_path, netns, monkeypatch):
    (tmp_path / "registries.conf").write_text(registry.REGISTRIES_CONF)
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    (tmp_path / "auth.json").write_text("{}")
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    if engine:
        before = stored(engine)
        settings = container_settings(engine, tmp_path, images={"base:1": engine.image})
    else:
        need_bubblewrap()
        settings = RuntimeSettings(cache_dir=str(tmp_path / "cache"), images={"base:1": small_image()})
    yield settings
    clear_cache(settings)
    assert [path for path in tmp_path.glob("cache/*/*") if path.is_dir()] == []
    assert not engine or stored(engine) == before


def stored(engine):
    """All of its images and containers."""
    builds = ["--external"] * isinstance(engine, Podman)
    return set(engine.run("images", "-aq").split() + engine.run("ps", "-aq", *builds).split())


@pytest.fixture
async def sandboxes(settings, tmp_path):
    async with aclosing(Sandboxes(settings, Owner(os.urandom(8).hex(), "w1", tmp_path))) as made:
        yield made


def dockerfile(folder, text, **fields):
    (folder / "context").mkdir(exist_ok=True)
    (folder / "context/Dockerfile").write_text(text)
    return SandboxSpec(dockerfile=folder / "context/Dockerfile", **fields)


APP = """
FROM base:1 AS first
RUN echo "built with $MIRROR" > /note
FROM base:1
COPY --from=first /note /note
RUN echo agent:x:1234:1234::/home/agent:/bin/sh >> /etc/passwd && rm /usr/bin/tac && mkdir /app && chown 1234 /app
WORKDIR /app
COPY . .
ENV WORD="a b"
USER agent
ENTRYPOINT ["false"]
"""


@on("bubblewrap", "podman", by_hand=["docker"])
async def test_a_dockerfile_and_a_setup_on_it_give_the_images_user_folder_and_variables(settings, sandboxes, tmp_path):
    settings.setup_env["MIRROR"] = "a mirror"
    spec = dockerfile(tmp_path, APP, setup="id -u > made")
    for name, text in {"kept": "", "secret": "", ".dockerignore": "secret\nDockerfile\n.dockerignore"}.items():
        (tmp_path / "context" / name).write_text(text)
    async with sandboxes.open(spec) as box:
        said = await box.run('pwd; echo "$WORD $HOME $MIRROR"; ls -A; cat made /note; command -v tac; touch /no')
        assert said.stdout == "/app\na b /home/agent \nkept\nmade\n1234\nbuilt with a mirror\n"
        assert "Permission denied" in said.stderr and box.command_defaults.entrypoint == ("false",)
        assert await box.run("touch /yes && id -u", user="root") == RunResult(0, "0\n")
    async with sandboxes.open(spec.refine({"image_defaults": False, "setup": ()})) as box:
        assert await box.run("pwd; id -u; echo $WORD; ls /app; [ ! -e /yes ]") == RunResult(
            0, "/workspace\n0\na b\nkept\n"
        )


@on(by_hand=["bubblewrap", "podman", "docker"])
async def test_a_failed_build_shows_its_log(sandboxes, tmp_path):
    with pytest.raises(PreparationFailed, match="no 42 here") as raised:
        await sandboxes.prepare(dockerfile(tmp_path, "FROM base:1\nRUN touch /a\nRUN echo no $((6 * 7)) here; false"))
    assert not raised.value.retryable
    with pytest.raises(PreparationFailed, match=r"(?i)FORM|no FROM"):
        await sandboxes.prepare(dockerfile(tmp_path, "FORM base:1\n", context=tmp_path / "context"))


@on(by_hand=["bubblewrap", "podman", "docker"])
async def test_disks_count_what_they_add_to_their_base(sandboxes, tmp_path):
    grow = "head -c {}000000 /dev/urandom > /{}".format
    spec = dockerfile(tmp_path, f"FROM base:1\nRUN {grow(3, 'a')}\nRUN {grow(4, 'b')}\nENV A=1", setup=grow(2, "c"))
    image, set_up = await sandboxes.prepare(spec)
    layers = {disk.key: disk.size for disk in (await sandboxes.preparer.cache()).disks()}
    own = image.size + sum(layers[key] for key in image.parents[-1:])
    assert (own // 10**6, set_up.size // 10**6) == (7, 2)


@on(by_hand=["bubblewrap", "podman", "docker"])
@pytest.mark.parametrize("step", ["dockerfile", "setup"])
async def test_a_killed_preparation_leaves_nothing(settings, sandboxes, engine, tmp_path, step):
    wait = f"sleep 600.{os.getpid()}; true"
    spec = dockerfile(tmp_path, "FROM base:1\nRUN touch /a\n" + f"RUN {wait}\n" * (step == "dockerfile"), setup=wait)
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "-", "check": "true"}))
    lines = [
        f"{name} = {json.dumps(getattr(settings, name))}"
        for name in ("runtime", "cache_dir")
        if getattr(settings, name)
    ]
    lines += [f"images.{json.dumps(name)} = {json.dumps(image)}" for name, image in settings.images.items()]
    lines += [f'options.container.{name} = "{value}"' for name, value in settings.options.get("container", {}).items()]
    (tmp_path / "settings.toml").write_text("\n".join(["[sandbox]", *lines]))
    command = [*CLI, "prepare", "shell", "--tasks", "tasks.jsonl", "-c", "settings.toml"]

    def waiting():
        mark = ["sleep", f"600.{os.getpid()}"]
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == mark]

    with subprocess.Popen([*command, "--option", f"sandbox={spec.model_dump_json()}"], cwd=tmp_path) as preparing:
        try:
            await eventually(lambda: waiting() or preparing.poll() is not None, 150)
            assert preparing.poll() is None
        finally:
            preparing.kill()
    if step == "dockerfile" and isinstance(engine, Podman):  # It lets the step that is running come to its end.
        waiting()[0].kill()
    if not (step == "dockerfile" and engine):  # Docker's step may last until the next tidying.
        await eventually(lambda: not waiting(), 30)

    async def is_tidy():
        await sandboxes.preparer.tidy()
        return not [*tmp_path.glob("cache/*/*.draft"), *tmp_path.glob("cache/*/*.trash")]

    await eventually(is_tidy)
    await eventually(lambda: not waiting(), 30)
    assert str(tmp_path) not in Path("/proc/mounts").read_text()
    assert not build_containers(tmp_path)


def build_containers(folder):
    """Those in the store that buildah has in the cache."""
    lists = folder.glob("cache/*/buildah/store/*-containers/containers.json")
    return [container for path in lists for container in json.loads(path.read_text())]


@on("bubblewrap")
async def test_a_build_that_timed_out_leaves_nothing(sandboxes, tmp_path):
    await sandboxes.prepare(dockerfile(tmp_path, "FROM base:1\n"))
    (tmp_path / "Slow").write_text("FROM base:1\nRUN sleep 600\n")
    with pytest.raises(PreparationFailed, match="took over 4 s"):
        await sandboxes.prepare(SandboxSpec(dockerfile=tmp_path / "Slow", setup_timeout=4))
    await eventually(lambda: not build_containers(tmp_path))


@on(by_hand=["podman", "docker"])
async def test_images_that_were_pruned_are_prepared_again(sandboxes, engine, tmp_path):
    spec = dockerfile(tmp_path, "FROM base:1\nRUN echo a > /a", setup="echo b > /b")
    for disk in reversed(await sandboxes.prepare(spec)):
        engine.run("rmi", f"localhost/rolloutd-disk:{disk.data['tag']}")
    async with sandboxes.open(spec) as box:
        assert await box.run("cat /a /b") == RunResult(0, "a\nb\n")


@on("bubblewrap", by_hand=["podman", "docker"])
async def test_a_private_registry_takes_the_users_login(settings, sandboxes, engine, tmp_path):
    settings.prepare_retry_after = 0
    image, source = f"{registry.HOST}/team/app:1", small_image()
    with registry.private_registry(tmp_path, engine.network if engine else f"/proc/{os.getpid()}/ns/net") as inside:
        buildah = [*inside, "buildah", "--root", tmp_path / "store", "--storage-driver", "vfs"]
        (tmp_path / "base").symlink_to(source.removeprefix("oci:"))
        pulled = subprocess.check_output([*buildah, "pull", "-q", "oci:base"], cwd=tmp_path, text=True).strip()
        subprocess.run([*buildah, "push", "--creds", f"{registry.USER}:{registry.PASSWORD}", pulled, image], check=True)
        with pytest.raises(SandboxError, match=r"(?i)authentication required|no basic auth|unauthorized"):
            async with sandboxes.open(SandboxSpec(image=image)):
                pass
        # The file is the one that `docker login` writes.
        login = ["login", "--authfile", tmp_path / "config.json", "-u", registry.USER, "-p", registry.PASSWORD]
        subprocess.run([*buildah, *login, "--tls-verify=false", registry.HOST], check=True)
        for spec in (SandboxSpec(image=image), dockerfile(tmp_path, f"FROM {image}\nENV A=1")):
            async with sandboxes.open(spec) as box:
                assert await box.read("/etc/image") == b"small\n"
            if engine and spec.image:
                engine.run("rmi", image)
    if engine:
        await (await sandboxes.preparer.cache()).trim(-1)
        if image.rpartition(":")[0] in engine.run("images"):
            engine.run("rmi", image)


@on(by_hand=["bubblewrap", "podman", "docker"])
async def test_a_view_shares_the_sandboxs_files_as_they_are_now(sandboxes, tmp_path):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/file").write_text("the host's")
    spec = dockerfile(tmp_path, "FROM base:1\nRUN mkdir /gone /tests /logs /logs/agent && touch /tests/old")
    async with sandboxes.open(spec.refine({"mounts": [{"source": tmp_path / "host", "target": "/data/m"}]})) as box:
        made = f"rmdir /gone; mkdir /new; echo 1 > /top; ln -s {tmp_path}/host /link; ln -s /new /logs/verifier"
        assert await box.run(made) == RunResult(0)
        async with box.private("/tests", "/logs/verifier") as view:
            seen = "ls -A /tests; ls -A /logs/verifier/; ls -d /gone /link/*; readlink /link; cat /top /data/m/*"
            assert (await view.run(seen)).stdout == f"{tmp_path}/host\n1\nthe host's"
            assert await view.run("echo 2 > /new/a; echo 3 > /logs/agent/b; echo 4 > /logs/verifier/c") == RunResult(0)
            assert (await view.run("touch /data/m/x")).exit_code == 1
            assert await box.run("cat /new/* /logs/agent/*") == RunResult(0, "2\n3\n")
            network = "readlink /proc/self/ns/net"
            assert await view.run(network) == await box.run(network)


@on(by_hand=["podman", "docker"])
async def test_commands_go_on_while_a_view_opens_and_a_cancel_leaves_no_pause(sandboxes):
    async def look():
        async with box.private("/tests") as view:
            await view.run(["sleep", "600"])

    async with sandboxes.open() as box:
        for commands in (1, 3, 6, 12):
            looking = asyncio.create_task(look())
            for _ in range(commands):
                assert await box.run("true") == RunResult(0)
            looking.cancel()
            await asyncio.wait([looking])
            assert looking.cancelled() and await box.run("true") == RunResult(0)


@on(by_hand=["podman", "docker"])
async def test_a_slow_receiver_loses_none_of_a_streams_end(sandboxes):
    async with sandboxes.open() as box:
        for size in (1_200_000, 1_500_000, 2_300_000):
            process = await box.stream(f"head -c {size} /dev/zero")
            await asyncio.sleep(4)  # Docker gives a finished command's output two seconds.
            assert sum([len(chunk) async for chunk in process]) == size
