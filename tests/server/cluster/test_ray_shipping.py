"""What `--launcher ray` decides before it needs Ray."""

import pytest

from rolloutd.protocol.errors import SetupError
from rolloutd.server.access.keys import make_keys
from rolloutd.server.access.zap import Role
from rolloutd.server.cluster import shipping
from rolloutd.server.cluster.shipping import Shipment
from rolloutd.server.config import EnvConfig
from rolloutd.server.config_sources import load_config
from tests.daemon import free_port, rolloutd


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def ship(files, env, tasks=None, exclude=(), keys=None):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)
        monkeypatch.chdir(tmp_path / "project")
        shipment = Shipment(list(exclude), keys and str(tmp_path / keys))
        settings = shipment.add_env(EnvConfig(env=env.format(tmp_path), tasks=tasks and str(tmp_path / tasks)))
        shipment.copy_to(out := tmp_path / "out")
        shipped = {str(file.relative_to(out)) for file in out.rglob("*.*")}
        return settings.env, settings.tasks, shipped

    return ship


def test_a_folder_is_shipped_without_secrets_or_bulk(ship, tmp_path):
    wanted = ["sums.py", "lib/helper.py", "tasks.csv"]
    not_wanted = [".env", ".git/x.y", "keys/worker.key", "curve.toml", "v/pyvenv.cfg", "v/a.py", "r/results.jsonl"]
    (tmp_path / "project/lib").mkdir(parents=True)
    (tmp_path / "project/lib/up").symlink_to(tmp_path / "project")
    files = [f"project/{name}" for name in (*wanted, *not_wanted, "models/big.bin", "lib/a.log")]
    result = ship(files, "{}/project/sums.py:Sums", "project/tasks.csv", ["models/", "*.log"], "project/curve.toml")
    assert result == ("./sums.py:Sums", "tasks.csv", {f"code/{name}" for name in wanted})


def test_a_file_in_a_package_takes_the_package_and_not_its_neighbours(ship):
    package = ["pkg/__init__.py", "pkg/sub/__init__.py", "pkg/sub/env.py"]
    files = [*(f"project/{name}" for name in package), "project/other.py", "data/t.jsonl", "data/other.jsonl"]
    env, tasks, shipped = ship(files, "{}/project/pkg/sub/env.py", "data/t.jsonl")
    assert (env, tasks) == ("./pkg/sub/env.py", "../tasks/t.jsonl")
    assert shipped == {*(f"code/{name}" for name in package), "tasks/t.jsonl"}


def test_a_folder_of_tasks_is_shipped_without_secrets(ship):
    files = ["project/a.txt", "data/train/0.jsonl", "data/.git/config.ini", "data/worker.key"]
    assert ship(files, "arithmetic", "data") == ("arithmetic", "../tasks/data", {"tasks/data/train/0.jsonl"})


@pytest.mark.parametrize(
    ("env", "shipped"),
    [("my_env:Env", True), ("verifiers:my-env", True), ("installed.env:Env", False), ("arithmetic", False)],
)
def test_a_module_is_shipped_only_from_the_working_folder(ship, env, shipped):
    assert ship(["project/my_env.py"], env) == (env, None, {"code/my_env.py"} if shipped else set())


def test_too_much_is_refused_before_anything_is_copied(ship, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "MAX_BYTES", 20)
    with pytest.raises(SetupError, match=r"weights\.bin.*exclude"):
        ship(["project/env.py", "project/weights.bin"], "{}/project/env.py")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"cpu": 2}, "Did you mean `cpus`"),
        ({"address": "local"}, "write `auto`"),
        ({"resources": {"licence": -1}}, "ray.resources.licence"),
        ({"runtime_env": {"working_dir": "."}}, "py_modules"),
    ],
)
def test_a_bad_ray_table_is_explained(table, words):
    with pytest.raises(SetupError, match=words):
        load_config(["arithmetic"], base={"ray": table}, variables={})


def test_the_launcher_says_what_it_lacks(tmp_path):
    serve = "serve", "arithmetic", "--launcher", "ray", "--bind", f"tcp://127.0.0.1:{free_port()}"
    assert "rolloutd keygen" in rolloutd(*serve).stderr
    make_keys(tmp_path, {"client": Role.CLIENT})
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")  # Installed or not.
    result = rolloutd(*serve, "--keys", tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, 'pip install ".[ray]"' in result.stderr) == (2, True)
