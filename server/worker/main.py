"""The program of a template: loads one environment, then forks workers. Its argument is its control socket."""

import encodings.idna  # noqa: F401  Or each worker would load it at its first connection.
import faulthandler
import gc
import io
import os
import signal
import sys
import traceback
from functools import partial

import msgspec
import uvloop
from setproctitle import setproctitle

from ...protocol.errors import SetupError
from ...system.forkserver import DUMP_STACKS, Control, ForkServer
from ..host import Host
from ..observe.logs import configure_logs
from ..rundir import crash_file
from .loop import Worker
from .native import NativeHost
from .spec import WorkerSpec, template_command

# A rollout holds about a hundred objects while it waits. At Python's 700, the collector walks them again and again.
GC_THRESHOLD = 10_000


def load_host(spec: WorkerSpec) -> Host:
    sys.path.append(os.getcwd())  # For module:Class. Last, so that it shadows nothing.
    if spec.env.env.startswith("verifiers:"):
        from ..verifiers.hosted import load_host as load_stock_host

        return load_stock_host(spec)
    return NativeHost(spec)


def run_template(control: Control) -> None:
    while not (orders := control.receive()):
        pass
    server = ForkServer(control, orders[0]["mark"], orders[0]["parent"])
    spec = WorkerSpec.model_validate(orders[0]["spec"])
    # A warning from the load is about the user's own files, so `eval`, which logs only errors, shows it too.
    configure_logs("warning" if spec.log_level == "error" else spec.log_level, spec.log_format, env=spec.name)
    _set_title(f"template {spec.name}")
    try:
        host = load_host(spec)
    except BaseException as error:  # sys.exit() on import too.
        control.send(failed=describe(error))
        server.exit(1)
    control.send(loaded=msgspec.to_builtins(host.info))
    server.serve(partial(run_worker, spec, host), partial(exec_worker, spec))


def run_worker(spec: WorkerSpec, host: Host | None, worker: str) -> None:
    _set_title(f"worker {spec.name} {worker}")
    configure_logs(spec.log_level, spec.log_format, env=spec.name, worker=worker)
    gc.set_threshold(GC_THRESHOLD)
    with crash_file(spec.run_dir, worker).open("w", errors="backslashreplace") as last_words:
        faulthandler.enable(last_words, all_threads=False)
        faulthandler.register(DUMP_STACKS, last_words, all_threads=False)
        try:
            loop = uvloop.new_event_loop()
            # Not uvloop.run, whose clean-up would wait for any task or thread that the environment left.
            loop.run_until_complete(Worker(spec, host or load_host(spec), worker).serve())
        except BaseException as error:
            last_words.write(describe(error))
            last_words.flush()
            os._exit(1)


def exec_worker(spec: WorkerSpec, worker: str) -> None:
    """Start again from nothing, as a fork of a process with threads may hold their locks."""
    # The spec can hold a key, so it goes by neither argument nor variable.
    fd = os.memfd_create("spec", flags=0)
    os.pwrite(fd, spec.model_dump_json().encode(), 0)
    command = [*template_command(spec.env.python), str(fd), worker]
    os.execvp(command[0], command)


def describe(error: BaseException) -> str:
    if isinstance(error, SetupError):
        return str(error)
    # The reader wants the environment's frames, not the way that we got to them.
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    noise = (os.path.join(ours, "server", ""), os.path.join(ours, "envs", ""), "<frozen", "uvloop/")
    theirs = [frame for frame in report.stack if not frame.filename.startswith(noise)]
    report.stack = traceback.StackSummary.from_list(theirs or report.stack)
    return "".join(report.format()).rstrip()


def _set_title(role: str) -> None:
    setproctitle(f"rolloutd: {role}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Or an environment's print() would reach a log file hours late.
        sys.stdout.reconfigure(line_buffering=True)
    if len(sys.argv) == 2:
        run_template(Control(int(sys.argv[1])))
    else:
        with open(int(sys.argv[1]), "rb") as spec_file:
            own_spec = WorkerSpec.model_validate_json(spec_file.read())
        run_worker(own_spec, None, sys.argv[2])
        os._exit(0)
