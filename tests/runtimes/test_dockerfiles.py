"""What an image is built from: the operator's images in place of a Dockerfile's, its context, and logins."""

import base64
import json
import os

import pytest

from rolloutd.runtimes.container.logins import find_logins
from rolloutd.runtimes.disks.images import map_image, read_source
from rolloutd.runtimes.errors import SandboxStartError

IMAGES = {"python:3.12": "localhost/py", "ghcr.io/a/b:1@sha256:ab": "localhost/exact", "docker.io/*": "mirror.test/*"}


@pytest.mark.parametrize(
    ("image", "mapped"),
    [
        ("docker.io/library/python:3.12", "localhost/py"),
        ("python:3.12@sha256:ab", "localhost/py"),
        ("ghcr.io/a/b:1@sha256:ab", "localhost/exact"),
        ("ghcr.io/a/b:1", "ghcr.io/a/b:1"),
        ("ubuntu", "mirror.test/library/ubuntu:latest"),
        ("localhost:5000/app", "localhost:5000/app"),
    ],
)
def test_an_image_is_mapped_by_its_full_name(image, mapped):
    assert map_image(image, IMAGES) == mapped


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dockerfiles_images_are_mapped_and_its_stages_and_text_are_not(tmp_path, encoding):
    lines = {
        "ARG V=3.12": "ARG V=3.12",
        "from --platform=linux/amd64 python:${V} AS ubuntu": "from --platform=linux/amd64 localhost/py AS ubuntu\nARG P",
        "RUN <<END": "RUN <<END",
        "from os": "from os",
        "END": "END",
        "RUN echo \\": "RUN echo \\",
        "  from here": "  from here",
        "FROM ubuntu": "FROM ubuntu\nARG P",
        "COPY --from=python:3.12 /a /a": "COPY --from=localhost/py /a /a",
        "COPY --from=0 /a /a": "COPY --from=0 /a /a",
        "FROM \\\r\n  python:3.12 \\\r\n  AS last": "FROM   localhost/py   AS last\nARG P",
    }
    (tmp_path / "Dockerfile").write_bytes("\r\n".join(lines).encode(encoding))
    assert read_source(str(tmp_path), None, IMAGES, ["P"]).dockerfile == "\n".join(lines.values())


def test_the_context_leaves_out_what_is_ignored(tmp_path):
    for name in ("a.py", "a.log", "deep/b.log", "deep/c.pyc", ".git/HEAD", "out/x", "out/keep"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "Dockerfile").write_text("FROM x\nCOPY . /app\n")
    (tmp_path / ".dockerignore").write_bytes(
        b"# note\r\n*.log\r\n**/*.py[cod]\r\n/.git/\r\nout\r\n!out/keep\r\n.d*\r\n"
    )
    files = read_source(str(tmp_path / "Dockerfile"), None, {}, []).files()
    names = [str(path.relative_to(tmp_path)) for path in files]
    assert names == ["Dockerfile", "a.py", "deep", "deep/b.log", "out/keep"]


def test_logins_come_from_files_and_helpers_and_a_broken_file_is_not_quoted(tmp_path, monkeypatch):
    for name in ("DOCKER_CONFIG", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    (helper := tmp_path / "docker-credential-test").write_text(
        '#!/bin/sh\nprintf \'{"Username": "%s", "Secret": "s"}\' "$(cat)"\n'
    )
    helper.chmod(0o755)
    stored = {"auth": base64.b64encode(b"me:a:b").decode()}
    config = {"auths": {"https://index.docker.io/v1/": stored, "other.test": stored}, "credHelpers": {"a.test": "test"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert find_logins(lambda host: host != "other.test") == {
        "docker.io": {"username": "me", "password": "a:b", "serveraddress": "https://index.docker.io/v1/"},
        "a.test": {"username": "a.test", "password": "s", "serveraddress": "a.test"},
    }
    (tmp_path / "auth.json").write_text('{"auths": hunter2')
    with pytest.raises(SandboxStartError, match=r"auth\.json is not a file of logins\. Log in again$"):
        find_logins(bool)
