import json
import subprocess
import sys

PROGRAM = """
import structlog
from rolloutd.server.observe.logs import configure_logs
configure_logs(style={style!r}, env="sums")
for _ in range({lines}):
    structlog.get_logger().warning("odd", text={text!r})
"""


def program(style="json", lines=1, text=""):
    return [sys.executable, "-c", PROGRAM.format(style=style, lines=lines, text=text)]


def test_a_pipe_that_nobody_reads_does_not_stop_the_process():
    with subprocess.Popen(program(lines=1000, text="x" * 10_000), stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
        assert json.loads(process.stderr.readline())["text"] == "x" * 10_000


def test_text_cannot_drive_the_terminal():
    shown = subprocess.run(program("console", text="\x1b[2J\ud800"), capture_output=True, text=True).stderr
    assert "\x1b" not in shown
    assert "x1b[2J" in shown
    assert "env=sums" in shown
