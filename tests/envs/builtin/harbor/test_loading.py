"""What is read from task folders, and what is reported of them. No sandbox is opened."""

import shutil

import pytest
from structlog.testing import capture_logs

from rolloutd.envs.builtin.harbor.files import select
from rolloutd.envs.builtin.harbor.verifier import parse_verdict
from rolloutd.envs.load.loading import load_env
from rolloutd.envs.load.settings import EnvSettings
from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes.settings import RuntimeSettings
from tests.envs.builtin.harbor.tasks import write_task
from tests.runtimes.local import need_bubblewrap
from tests.shared_data import unavailable

COMPOSE = "environment/docker-compose.yaml"


@pytest.fixture(autouse=True)
def _runtime_works():
    need_bubblewrap()
    if not shutil.which("buildah"):
        unavailable("Harbor tasks on bubblewrap need: apt-get install buildah")


def load(folder, runtime=None, **options):
    settings = EnvSettings(env="harbor", tasks=folder and str(folder), options=options)
    return load_env("harbor", settings, RuntimeSettings(runtime=runtime))


def specs(folder, **options):
    loaded = load(folder, **options)
    return loaded.env.all_specs(loaded.tasks[0])


def names(folder, **options):
    return [task.name for task in load(folder, **options).tasks]


def test_tasks_are_found_at_any_depth_and_chosen_by_name(tmp_path):
    for name in ("b", "a", "set/c", ".git/d"):
        write_task(tmp_path / name)
    (tmp_path / "bad.txt").write_bytes(b"\xef\xbb\xbfa\r\nset/c \r\ngone\r\n")
    assert names(tmp_path) == ["a", "b", "set/c"]
    assert names(tmp_path / "a") == names(tmp_path / "a/task.toml") == ["a"]
    assert names(tmp_path, exclude="a, c") == names(tmp_path, exclude='["a", "set/*"]') == ["b"]
    assert names(tmp_path, exclude_from=str(tmp_path / "bad.txt")) == ["b"]
    assert names(tmp_path, include="set/*") == ["set/c"]
    with pytest.raises(SetupError, match="is named 'set/cc'"):
        load(tmp_path, exclude="set/cc")


def test_a_start_without_tasks_or_isolation_is_refused(tmp_path):
    for folder, said in [(None, "needs --tasks DIR"), (tmp_path, "no task.toml"), (tmp_path / "x", "not a folder")]:
        with pytest.raises(SetupError, match=said):
            load(folder)
    with pytest.raises(SetupError, match="need images and isolation"):
        load(write_task(tmp_path), "subprocess")


def test_the_prompt_has_no_canary_and_the_fingerprint_follows_content(tmp_path):
    text = "<!-- CANARY 1 -->\r\n# canary 2\r\n\r\nFeed the canary.\r\n".encode("utf-16")
    first = load(write_task(tmp_path / "one/t", "[metadata]\nday = 2020-01-02", {"instruction.md": text}))
    assert (first.tasks[0].prompt, first.tasks[0].metadata) == ("Feed the canary.\n", {"day": "2020-01-02"})
    copy = shutil.copytree(tmp_path / "one/t", tmp_path / "two/t")
    assert load(copy).info.fingerprint == first.info.fingerprint
    (copy / "tests/test.sh").write_text("true")
    assert load(copy).info.fingerprint != first.info.fingerprint


def test_the_environment_table_becomes_a_spec(tmp_path):
    toml = (
        '[environment]\ndocker_image = "a/b:1"\nmemory = "2G"\nstorage_mb = 100\nworkdir = "/w"\nallow_internet = false'
    )
    write_task(tmp_path, files={"task.toml": toml})
    [spec] = specs(tmp_path)
    assert (spec.image, spec.memory, spec.disk, spec.workdir, spec.network) == (
        "a/b:1",
        2 << 30,
        100 << 20,
        "/w",
        "none",
    )
    assert not spec.copies and specs(tmp_path, force_build=True)[0].dockerfile == f"{tmp_path}/environment/Dockerfile"
    (tmp_path / "environment/Dockerfile").rename(tmp_path / "environment/data.txt")
    assert specs(tmp_path)[0].copies == {f"{tmp_path}/environment": "."}


def test_a_separate_verifier_has_its_own_image_network_and_variables(tmp_path):
    toml = '[environment]\nenv = {A = "1"}\n[verifier.environment]\n'
    write_task(tmp_path, toml)
    agent, own = specs(tmp_path)
    assert (own.dockerfile, own.network, own.env, agent.network) == (agent.dockerfile, "open", {}, "none")
    write_task(tmp_path, toml, {"tests/Dockerfile": "FROM a"})
    assert specs(tmp_path)[1].dockerfile == f"{tmp_path}/tests/Dockerfile"
    write_task(tmp_path, toml + 'docker_image = "judge"\n[verifier]\nnetwork_mode = "no-network"')
    assert (specs(tmp_path)[1].image, specs(tmp_path)[1].network) == ("judge", "none")


def test_only_listed_variables_of_the_host_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HARBOR_TEST_KEY", "a-value-of-the-host")
    compose = "services:\n  main:\n    environment: [HARBOR_TEST_KEY, B=2]\n    build: {args: {HTTP_PROXY: x}}"
    write_task(tmp_path, '[environment]\nenv = {A = "${HARBOR_TEST_KEY:-plain}"}', {COMPOSE: compose})
    assert specs(tmp_path)[0].env == {"A": "plain", "B": "2", "HARBOR_TEST_KEY": ""}
    assert specs(tmp_path, secrets="HARBOR_TEST_KEY")[0].env["A"] == "a-value-of-the-host"


UNSUPPORTED = {
    "sidecars (db)": ("", {COMPOSE: "services: {main: {}, db: {image: x}}"}),
    "sets privileged for main": ("", {COMPOSE: "services: {main: {privileged: true}}"}),
    "collects from sidecars": ('artifacts = [{source = "/a", service = "db"}]', {}),
    "gpu=1": ("[environment]\ngpus = 1", {}),
    "MCP servers": ('[environment]\nmcp_servers = [{name = "a", url = "http://a"}]', {}),
    "needs windows": ('[environment]\nos = "windows"', {}),
    "allow-list": ("", {"task.toml": '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.example"]'}),
    "different networks": ('[verifier]\nnetwork_mode = "public"', {}),
    "secrets=HOME": ('[verifier]\nenv = {A = "${HOME}"}', {}),
    "replace the verifier": ('artifacts = ["/"]\n[verifier]\nenvironment_mode = "separate"', {}),
}


def test_what_cannot_be_honoured_is_reported_for_each_task(tmp_path):
    for number, task in enumerate(UNSUPPORTED.values()):
        write_task(tmp_path / str(number), *task)
    with pytest.raises(SetupError, match=r"no task in .* can run here:\n  0: .*sidecars"):
        load(tmp_path)
    write_task(tmp_path / "limited", "[environment]\ncpus = 1\n[agent]\nuser = 'worker'\ntimeout_secs = 1")
    with capture_logs() as logs:
        assert names(tmp_path) == ["limited"]
    causes = {entry["task"]: entry["cause"] for entry in logs if "task" in entry}
    assert [said for number, said in enumerate(UNSUPPORTED) if said not in causes[str(number)]] == []
    assert [(entry["tasks"], entry["difference"]) for entry in logs if "tasks" in entry] == [
        ("limited", "task.toml has the unknown key agent.timeout_secs"),
        ("limited", "bubblewrap cannot enforce its cpus here"),
    ]


def test_a_shared_verifier_beside_a_root_policy_gets_a_warning(tmp_path):
    write_task(tmp_path / "root")
    write_task(tmp_path / "worker", '[agent]\nuser = "worker"')
    write_task(tmp_path / "separate", '[verifier]\nenvironment_mode = "separate"')
    with capture_logs() as logs:
        load(tmp_path)
    assert [entry["tasks"] for entry in logs if "can forge" in entry.get("difference", "")] == ["root"]


FAULTY = {
    "task.toml: line 1": ("a = = 1", {}),
    "agent.timeout_sec": ("[agent]\ntimeout_sec = -1", {}),
    "a step's name": ('[[steps]]\nname = "../x"', {}),
    "instruction.md: No such file": ("", {"instruction.md": None}),
    "task.toml: No such file": ("", {"task.toml": None}),
    "tests/test.sh is missing": ("", {".harborignore": "*.sh"}),
    "neither environment/Dockerfile": ("", {"environment/Dockerfile": None}),
    "not a compose file": ("", {COMPOSE: "- a"}),
    "the link tests/outside": ("", {}),
}


def test_faulty_tasks_fail_the_start_and_are_all_named(tmp_path):
    for number, task in enumerate(FAULTY.values()):
        folder = write_task(tmp_path / str(number), *task)
    (tmp_path / "private.txt").touch()
    (folder / "tests/outside").symlink_to(tmp_path / "private.txt")
    with pytest.raises(SetupError) as raised:
        load(tmp_path)
    lines = str(raised.value).split("\n")[1:]
    assert [line for said, line in zip(FAULTY, lines, strict=True) if said not in line] == []


def test_the_nearest_ignore_file_decides(tmp_path):
    files = {".harborignore": "*.log\ncache/", "tests/.harborignore": "!kept.log"}
    write_task(tmp_path, files=files | dict.fromkeys(["tests/a.log", "tests/kept.log", "tests/cache/b"], ""))
    assert list(select(tmp_path, [tmp_path / "tests"])) == ["kept.log", "test.sh"]


def test_a_verdict_is_finite_numbers():
    assert parse_verdict("reward.txt", b" 0.5\r\n") == {"reward": 0.5}
    assert parse_verdict("reward.json", b'{"a": true, "b": -2}') == {"a": 1, "b": -2}
    bad_json = [b"", b"1", b"{}", b'{"a": "1"}', b'{"a": NaN}', b'{"a": %d}' % 10**400, b"[" * 100_000]
    for name, contents in [("reward.txt", [b"", b"nan", b"1\n0", b"\xff"]), ("reward.json", bad_json)]:
        for content in contents:
            with pytest.raises(ValueError, match="it holds"):
                parse_verdict(name, content)
