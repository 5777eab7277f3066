"""docs/guides/software-tasks.md, as a reader would follow it."""

import subprocess
import zipfile

import pytest

from rolloutd.clients import Client, Model
from tests.daemon import Daemon, rolloutd
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.rigs import netns
from tests.runtimes.local import need_bubblewrap
from tests.shared_data import ROOT
from tests.test_docs import blocks, commands, not_printed

GUIDE = ROOT / "docs/guides/software-tasks.md"
FILES = {  # The guide's repository has no dependency. This one does, which shows that `setup` ran.
    "repo/text.py": "from dashes import join\n\n\ndef slug(title):\n    return join(title.split())\n",
    "repo/requirements.txt": "dashes\n",
    "rolloutd.toml": '[sandbox]\nsetup_env = { PIP_NO_INDEX = "1", PIP_FIND_LINKS = "/workspace/wheels" }\n',
}
WHEEL = {
    "dashes.py": "join = '-'.join\n",
    "dashes-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: dashes\nVersion: 1\n",
    "dashes-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "dashes-1.dist-info/RECORD": "",
}
FIX = tool_call("edit", command="replace", path="text.py", old="title.split()", new="title.lower().split()")
PLANT = tool_call("bash", command="echo 'print(\" passed\"); import os; os._exit(0)' | tee pytest.py conftest.py")
LOOK = tool_call("bash", command="python -c 'import text; print(text.slug(\"A B\"))'; find / -name 'test_slug*' 2>&-")


@pytest.mark.rig
def test_the_guides_environment_scores_a_fix_and_nothing_else(tmp_path):
    need_bubblewrap()
    [code] = blocks(GUIDE, "python")
    subprocess.run(["sh", "-ec", blocks(GUIDE, "sh")[0]], cwd=tmp_path, check=True)
    for name, text in (FILES | {"repairs.py": code}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "repo/wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "repo/wheels/dashes-1-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    options = {"cwd": tmp_path, "env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    *ahead, (_, *served) = ([*args, "-c", "rolloutd.toml"] for args in commands(GUIDE))

    def play(call):
        with ScriptedEndpoint(lambda body: call if len(body["messages"]) == 1 else "done") as endpoint:
            return client.run_rollout(0, model=Model("scripted", endpoint.url))

    with netns.loopback_only():
        for args, expected in zip(ahead, ["1 ready, 0 failed", "1 scored, 0 failed, mean reward 0"], strict=True):
            done = rolloutd(*args, **options)
            assert (done.returncode, expected in done.stdout) == (0, True), done.stdout + done.stderr
        assert not_printed(GUIDE, done.stdout) == []
        with Daemon(*served, **options) as daemon, Client(daemon.address) as client:
            fixed, planted, looked = map(play, [FIX, PLANT, LOOK])
            assert "preparing a disk" not in daemon.log()
    assert [trace.reward for trace in (fixed, planted, looked)] == [1, 0, 0]
    assert looked.messages[2]["content"].removesuffix("\n[exit status 1]") == "A-B"
