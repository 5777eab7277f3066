"""The program of a worker's template: it loads one environment, then forks workers."""

import encodings.idna  # noqa: F401  Or each worker would load it at its first connection.
import faulthandler
import os
import socket
import sys
from contextlib import suppress
from functools import cached_property

from ...inference.tokens.preloading import Preloader
from ...protocol.codec import prepare_unpack
from ...protocol.messages import EnvInfo, RunRequest
from ...system.event_loop import EventLoop
from ...system.forkserver import describe_failure, run_template
from ...system.linux import set_title
from ...system.marker import install_marker
from ...system.streams import conceal_prints
from ..config import WorkerSpec
from ..host import Host
from ..observe.logs import add_log_context, configure_logs
from ..worker_files import DUMP_STACKS, DUMP_THREADS, crash_file, marker_file, threads_file, tokenizers_folder
from .loop import WorkerLoop
from .native import NativeHost


class WorkerProgram:
    def __init__(self, spec: bytes) -> None:
        self._spec = WorkerSpec.model_validate_json(spec)
        self._preloader = Preloader(tokenizers_folder(self._spec.run_dir, self._spec.name))
        self._logs_configured = False

    @cached_property
    def _host(self) -> Host:
        sys.path.append(os.getcwd())  # For module:Class. Last, so that it shadows nothing.
        if self._spec.env.env.startswith("verifiers:"):
            from ..verifiers.hosted import StockHost

            return StockHost(self._spec)
        conceal_prints()
        return NativeHost(self._spec)

    def load(self) -> EnvInfo:
        spec = self._spec
        # A warning from the load is about the user's own files, so `eval`, which logs only errors, shows it too.
        configure_logs("warning" if spec.log_level == "error" else spec.log_level, spec.log_format, env=spec.name)
        set_title(f"template {spec.name}")
        info = self._host.info
        prepare_unpack(RunRequest)
        self._configure_logs()
        return info

    def load_more(self) -> None:
        with suppress(OSError):
            self._preloader.preload()

    def run(self, name: str, link: socket.socket | None) -> None:
        spec = self._spec
        set_title(f"worker {spec.name} {name}")
        self._configure_logs()
        add_log_context(worker=name)
        with crash_file(spec.run_dir, name).open("w", encoding="utf-8", errors="backslashreplace") as last_words:
            faulthandler.enable(last_words, all_threads=False)
            faulthandler.register(DUMP_STACKS, last_words, all_threads=False)
            try:
                faulthandler.register(DUMP_THREADS, threads_file(spec.run_dir, name).open("a"), all_threads=True)
                loop = EventLoop()
                install_marker(marker_file(spec.run_dir, name), loop)
                # Not uvloop.run, whose clean-up would wait for any task or thread that the environment left.
                loop.run_until_complete(WorkerLoop(spec, self._host, name).serve(self._preloader))
            except BaseException as error:
                last_words.write(describe_failure(error))
                last_words.flush()
                os._exit(1)

    def _configure_logs(self) -> None:
        """Undo what the environment's imports did to logging. A forked worker has this from its template."""
        if not self._logs_configured:
            self._logs_configured = True
            configure_logs(self._spec.log_level, self._spec.log_format, env=self._spec.name)

    def clean_up(self, name: str | None) -> None:
        """Nothing: the daemon's sweep removes a worker's folder, with its sandboxes."""


if __name__ == "__main__":
    run_template(WorkerProgram)
