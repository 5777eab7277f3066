import pytest

from rolloutd.protocol import SetupError
from rolloutd.server.config import cpus
from rolloutd.server.config_sources import load_config


def load(tmp_path, text="", envs=("arithmetic",), flags=None, encoding="utf-8", **variables):
    file = tmp_path / "rolloutd.toml"
    file.write_bytes(text.encode(encoding))
    return load_config(envs, flags, str(file), variables=variables)


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    text = "slots = 1\nmax_attempts = 1\nmax_queued = 1\ntimeout = 1\n[envs.arithmetic]\nslots = 2\ntimeout = 2\n"
    config = load(tmp_path, text, flags={"slots": "4"}, ROLLOUTD_SLOTS="3", ROLLOUTD_MAX_ATTEMPTS="3")
    env = config.envs["arithmetic"]
    assert (env.slots, env.max_attempts, env.timeout, env.max_queued, env.limits().max_slots) == (4, 3, 2, 1, 16)


def test_variables_reach_tables_and_lists(tmp_path):
    config = load(
        tmp_path,
        ROLLOUTD_RUNTIME="container",
        ROLLOUTD_MODEL__RETRIES="9",
        ROLLOUTD_ALLOWED_URLS="http://a/v1, http://b/v1",
        ROLLOUTD_ALLOW='["127.0.0.0/8"]',
        ROLLOUTD_MAX_MEMORY="2GiB",
        ROLLOUTD_PORT="tcp://127.0.0.1:5000",
    )
    assert (config.sandbox.runtime, config.model.retries) == ("container", 9)
    assert config.model.allowed_urls == ["http://a/v1", "http://b/v1"]
    assert (str(config.allow[0]), config.envs["arithmetic"].max_memory) == ("127.0.0.0/8", 2**31)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_and_its_paths_are_its_own(tmp_path, encoding):
    config = load(tmp_path, "[envs.sums]\r\nenv = 'sums.py'\r\ntasks = 'é.csv'\r\n", envs=(), encoding=encoding)
    assert (config.envs["sums"].env, config.envs["sums"].tasks) == (f"{tmp_path}/sums.py", f"{tmp_path}/é.csv")


def test_environments_are_named_after_what_was_typed(tmp_path):
    config = load(tmp_path, envs=["math", "a/sums.py", "pkg.mod:Quiz", "verifiers:wordle", "easy=arithmetic"])
    assert list(config.envs) == ["math", "sums", "Quiz", "wordle", "easy"]


def test_a_stored_config_loads_again_unchanged(tmp_path):
    config = load(tmp_path, "workers = '2:3'\nruntime = 'subprocess'\nmax_memory = '1GB'\n[options]\nseed = 1")
    assert load_config(base=config.model_dump(mode="json", exclude_unset=True), variables={}) == config


@pytest.mark.parametrize(
    ("text", "variables", "message"),
    [
        ("slotz = 1", {}, "unknown setting `slotz`. Did you mean `slots`?"),
        ("max-slots = 1", {}, "Did you mean `max_slots`?"),
        ("[envs.arithmetic]\nworker = 1", {}, "`worker` in [envs.arithmetic]. Did you mean `workers`?"),
        ("[model]\nretry = 1", {}, "Did you mean `retries`?"),
        ("[model]\nslots = 1", {}, "belongs at the top"),
        ("", {"ROLLOUTD_WORKRES": "2"}, "Did you mean ROLLOUTD_WORKERS?"),
        ("workers = '4:2'", {}, "workers = '4:2': write MIN:MAX"),
        ("slots = 0", {}, "bad setting slots = 0"),
        ("slots = 8\nmax_slots = 4", {}, "max_slots (4) is below slots (8)"),
        ("bind = '5000'", {}, "Write tcp://HOST:PORT"),
        ("[[envs]]\nenv = 'guess'", {}, "such as [envs.sums]"),
        ("[env]\nname = 'guess'", {}, "`env` names one environment"),
        ("allow = ['trainer1']", {}, "addresses and not names"),
        ("timeout = 1e308", {}, "bad setting timeout"),
        (
            "slots =\xa08",
            {},
            "line 1, column 8: a no-break space (U+00A0), as pasted text often has. Type a plain space.",
        ),
        (
            "\nslots\u200b = 8",
            {},
            "line 2, column 6: a zero width space (U+200B), as pasted text often has. Delete it.",
        ),
        ("runtime = “subprocess”", {}, 'a left double quotation mark (U+201C), as pasted text often has. Type ".'),
        ("runtime = subprocess", {}, "text needs quotes"),
        ("workers = 1:4", {}, "text needs quotes"),
        ("```toml\nslots = 8\n```", {}, "line 3, column 1: a Markdown fence"),
        ("slots: 8", {}, "with = in place of the colon"),
        ("[options]\nfast = True", {}, "in small letters"),
        ('tasks = "C:\\data\\q.csv"', {}, "Use single quotes"),
        ("slots = ", {}, "rolloutd.toml is not valid TOML"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(tmp_path, text, variables, message):
    with pytest.raises(SetupError) as raised:
        load(tmp_path, text, **variables)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("slotz = 1\ntimeout = -1\n[model]\nretry = 1", ["`slotz`", "timeout = -1", "`retry`"]),
        ("slots = \ntimeout = 1\nruntime = subprocess", ["line 1", "line 3"]),
        ("slots =\xa00\nworkrs = 1", ["no-break space", "`workrs`", "slots = 0"]),
        ("slots = 1\n[envs.arithmetic\nslots = 2\n[model]\nretry = 1", ["line 2", "`retry`"]),
        ("allow = [\n  oops,\n  '::1',\n]", ["line 2"]),
        ("slots = 1\nslots = 2\nslotz = 3", ["line 2", "`slotz`"]),
    ],
)
def test_every_mistake_of_a_file_is_reported_and_no_other(tmp_path, text, expected):
    with pytest.raises(SetupError) as raised:
        load(tmp_path, text)
    lines = str(raised.value).splitlines()
    assert len(lines) == len(expected) and all(map(str.__contains__, lines, expected)), lines


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/hidden\n0::/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_the_default_maximum_follows_the_cgroup(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus(tmp_path) == expected


def test_flags_read_as_people_type_them(tmp_path):
    flags = {"allow": ["10.0.0.1, 10.0.1.0/24", "::1"], "log_level": "INFO"}
    config = load(tmp_path, envs=["/runs/lr=3/sums.py"], flags=flags)
    assert ([*map(str, config.allow)], config.log_level) == (["10.0.0.1/32", "10.0.1.0/24", "::1/128"], "info")
    assert config.envs["sums"].env == "/runs/lr=3/sums.py"


@pytest.mark.parametrize("text", ["", "easy=", "=arithmetic"])
def test_an_empty_shell_variable_is_no_environment(tmp_path, text):
    with pytest.raises(SetupError, match="names no environment"):
        load(tmp_path, envs=[text])
