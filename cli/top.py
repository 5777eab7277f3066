"""`rolloutd top`."""

import argparse
import contextlib
import select
import shutil
import sys
import termios
import tty
from collections.abc import Iterator

from ..clients import Client, Unreachable
from ..protocol.status import EnvStatus, Status
from ..protocol.wording import printable
from .control import add_connect_arguments, connect_options
from .status import duration, model_lines, oldest_table, worker_table

_PHASES = ("queue", "model", "tools", "sandbox", "scoring")
_RATE_SECONDS = 10.0
_SLOWEST_SHOWN = 5
_OWN_SCREEN, _OLD_SCREEN = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connect_arguments(parser)
    parser.add_argument("--interval", type=float, default=1.0, metavar="SECONDS", help="between updates (default 1)")


def run(args: argparse.Namespace) -> int:
    with Client(**connect_options(args)) as client:
        history = [client.status(timeout=5)]
        if not (sys.stdout.isatty() and sys.stdin.isatty()):
            print(printable("\n".join(render(history[0], history[0], client.address, height=10_000))))
            return 0
        with _own_screen(), contextlib.suppress(KeyboardInterrupt):
            while True:
                width, height = shutil.get_terminal_size()
                try:
                    now = client.status(timeout=2)
                    recent = (
                        old for old in history if old.boot == now.boot and now.uptime - old.uptime < _RATE_SECONDS
                    )
                    history = [*recent, now]
                    lines = render(now, history[0], client.address, height)
                except Unreachable as error:
                    lines = [str(error)]
                shown = (printable(line)[: width - 1] + _CLEAR_LINE for line in lines[:height])
                print(_HOME + "\n".join(shown) + _CLEAR_BELOW, end="", flush=True)
                if select.select([sys.stdin], [], [], max(0.1, args.interval))[0] and sys.stdin.read(1) in ("q", ""):
                    break
    return 0


def render(now: Status, before: Status, address: str, height: int) -> list[str]:
    """Rates are since `before`."""
    state = "ready" if now.ready else f"NOT READY: {' '.join((now.problem or '').split())}"
    state += f", {now.paused_clients} paused clients" if now.paused_clients else ""
    lines = [f"rolloutd at {address}, up {duration(now.uptime)}, {state} (q quits)"]
    for env, earlier in zip(now.envs, before.envs, strict=True):
        lines += ["", *_env_lines(env, earlier, now.uptime - before.uptime)]
    workers = worker_table(sorted(now.workers, key=lambda worker: -worker.slots))
    room = max(4, height - len(lines) - 2)
    shown = max(room // 2, room - len(now.oldest) - 1)
    if len(workers) > shown:
        workers[shown - 1 :] = [f"and {len(workers) - shown + 1} more workers"]
    return [*lines, "", *workers, "", *oldest_table(now.oldest)]


def _env_lines(env: EnvStatus, before: EnvStatus, seconds: float) -> list[str]:
    ended, tokens = (
        (env.completed + env.failed - before.completed - before.failed),
        env.output_tokens - before.output_tokens,
    )
    rates = f", {ended / seconds:,.1f} rollouts/s, {tokens / seconds:,.0f} tokens/s" if seconds > 0.5 else ""
    lines = [
        f"{env.name}: {env.running:,} of {env.capacity:,} slots, {env.queued:,} queued{rates}",
        f"  ended    {env.completed:,} completed, {env.failed:,} failed, {env.cancelled:,} cancelled, "
        f"{env.refused:,} refused; {env.restarts:,} worker restarts",
    ]
    if env.scored:
        recent, gained = env.scored - before.scored, env.reward_sum - before.reward_sum
        lately = f" ({gained / recent:.3f} lately)" if recent else ""
        tool_errors = f", {env.tool_errors:,} tool errors" if env.tool_errors else ""
        truncated = f"{env.truncated / env.scored:.1%} truncated"
        lines.append(f"  reward   mean {env.reward_sum / env.scored:.3f}{lately}, {truncated}{tool_errors}")
    if env.errors:
        lines.append(f"  errors   {_counts(env.errors)}")
    lines += (f"  model    {line}" for line in model_lines(env))
    if env.phases:
        lines.append(f"  now in   {_counts(env.phases)}")
    if total := env.completed + env.failed:
        means = (f"{phase} {env.seconds.get(phase, 0.0) / total:.2f}s" for phase in _PHASES)
        lines.append(f"  mean     {', '.join(means)}")
        for label, split in (("tools", env.tool_seconds), ("scoring", env.reward_seconds)):
            if slowest := sorted(split.items(), key=lambda item: -item[1])[:_SLOWEST_SHOWN]:
                lines.append(f"  {label:<8} " + ", ".join(f"{name} {spent / total:.2f}s" for name, spent in slowest))
    return lines


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


@contextlib.contextmanager
def _own_screen() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    print(_OWN_SCREEN, end="")
    try:
        yield
    finally:
        print(_OLD_SCREEN, end="", flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
