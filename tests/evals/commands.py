"""The real command, in a folder of the test's."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

from tests.daemon import CLI


def number_in(body):
    return int(body["messages"][-1]["content"].split()[-1])


def right_if_even(body):
    return str(number_in(body)) if number_in(body) % 2 == 0 else f"maybe {number_in(body)}"


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class Project:
    """A user's folder, with quiz.py in it. Runs go to `out`."""

    def __init__(self, path, endpoint):
        self.path, self.endpoint = path, endpoint
        self.address = None  # Of a running daemon to use, in place of one for each run.
        self.out = path / "out"
        shutil.copy(Path(__file__).with_name("quiz.py"), path)

    def edit(self, old, new, name="quiz.py"):
        text = (self.path / name).read_text()
        assert old in text
        (self.path / name).write_text(text.replace(old, new))

    def new_run(self, *flags, env="Quiz"):
        if env in ("Quiz", "Contest"):
            env = f"--connect {self.address} --env {env}" if self.address else f"quiz.py:{env}"
        return ["eval", *env.split(), "--model", "policy", "--base-url", self.endpoint.url, "-o", "out", *flags]

    @contextmanager
    def start(self, *args, variables=None, prefix=(), **options):
        options = {"cwd": self.path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        argv = [*prefix, *CLI, *map(str, args)]
        environ = os.environ | (variables or {})
        with subprocess.Popen(argv, env=environ, text=True, start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *args, status=0, **options):
        """Returns all that it printed."""
        with self.start(*args, **options) as process:
            printed = "".join(process.communicate())
        assert process.returncode == status and "Traceback" not in printed, printed
        return printed

    def eval(self, *flags, env="Quiz", **options):
        return self.run(*self.new_run(*flags, env=env), **options)

    def resume(self, *flags, **options):
        return self.run("eval", "--resume", self.out, *flags, **options)

    def asked(self):
        """The tasks that the model was asked about since the last call."""
        numbers = sorted(map(number_in, self.endpoint.requests))
        self.endpoint.requests.clear()
        return numbers
