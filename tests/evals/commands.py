"""The real command, in a folder of the test's."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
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


class Forker:
    """The tests' end of forker.py."""

    def __init__(self):
        self._process = None

    def run(self, args, cwd):
        if self._process is None:
            command, pipe = [sys.executable, "-P", Path(__file__).with_name("forker.py")], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        with tempfile.NamedTemporaryFile("r") as log:
            request = {"args": args, "cwd": cwd, "environ": dict(os.environ), "log": log.name}
            try:
                print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
                return int(self._process.stdout.readline()), log.read()
            except BaseException:  # A command that hung must not hold up the next test's.
                self.close()
                raise

    def close(self):
        if self._process:
            with self._process:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process = None


class Project:
    """A user's folder, with quiz.py in it. Runs go to `out`."""

    def __init__(self, path, endpoint, forker):
        self.path, self.endpoint, self._forker = path, endpoint, forker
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

    def run(self, *args, status=0, cwd=None, **options):
        """Returns all that it printed. With any of `start`'s options, it gets a new interpreter."""
        if options:
            with self.start(*args, cwd=cwd or self.path, **options) as process:
                printed = "".join(process.communicate())
            ended = process.returncode
        else:
            ended, printed = self._forker.run([*map(str, args)], cwd or self.path)
        assert ended == status and "Traceback" not in printed, printed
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
