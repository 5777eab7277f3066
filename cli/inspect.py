"""`rolloutd inspect`: what a running request is doing, and an operator's cancel."""

import argparse
import asyncio
import json
import shlex
import textwrap
from collections.abc import Iterable, Iterator

from ..protocol.codec import pack, to_json
from ..protocol.errors import SetupError
from ..protocol.inspection import BlockedWorker, Inspection, InspectRequest, RunningRollout, Wait
from ..protocol.trace import Message, Phase
from .control import add_connect_arguments, operator_client
from .conversation import SHOWN, WHOLE, labelled, message_lines
from .eval_report import note, say
from .status import duration, oldest_table

LAST_MESSAGES = 12
MEMBERS_IN_FULL = 4  # The others of a group get a line for each wait.
TIMEOUT = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", nargs="?", help="a request's id, or ID-NUMBER for one member (default: list the oldest)")
    add("--cancel", action="store_true", help="then end the request; its trainer gets the error `cancelled`")
    add("--full", action="store_true", help="print every member, and every message whole")
    add("--json", action="store_true", help="print all of it as JSON")
    add_connect_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.cancel and not args.id:
        raise SetupError("--cancel needs a request's id. `rolloutd inspect` lists the oldest.")
    asyncio.run(_inspect(args))
    return 0


async def _inspect(args: argparse.Namespace) -> None:
    async with operator_client(args) as client:
        if not args.id:
            oldest = (await client.status()).oldest
            _print(oldest, oldest_table(oldest) if oldest else ["No request is running."], args.json)
            return
        inspection = await client.inspect(args.id, timeout=TIMEOUT)
        _print(inspection, describe(inspection, args.full), args.json)
        if args.cancel:
            await client._operate("abort", TIMEOUT, pack(InspectRequest(args.id)))
            note(f"Cancelled {inspection.id}.")


def _print(value: object, lines: Iterable[str], as_json: bool) -> None:
    # As ASCII, JSON holds nothing that could drive a terminal.
    say(json.dumps(json.loads(to_json(value))) if as_json else "\n".join(lines))


def describe(request: Inspection, full: bool = False) -> Iterator[str]:
    task = "a task of its own" if request.task_idx is None else f"task {request.task_idx}"
    group = f", {len(request.finished)} of {request.n} members finished" if request.n > 1 else ""
    tags = f", tagged {', '.join(request.tags)}" if request.tags else ""
    yield f"{request.id}: {request.env}, {task}{group}{tags}"
    left = "stands still, as its trainer has paused" if request.paused else f"is in {duration(request.seconds_left)}"
    yield f"It arrived {duration(request.age)} ago, and its deadline {left}."
    if request.worker is None:
        yield "It is waiting in the queue." if request.phase == Phase.QUEUE else "It has just ended."
        return
    yield f"Attempt {request.attempts} runs on worker {request.worker}, pid {request.pid} on {request.host}."
    if request.blocked:
        yield from _blocked_lines(request, request.blocked)
    if not request.members and request.phase != Phase.WORKER:
        yield f"The worker's last word on it: {request.phase}."
    longest_first = sorted(request.members, key=lambda rollout: -(rollout.waits[-1].seconds if rollout.waits else 0))
    for place, rollout in enumerate(longest_first):
        yield from _member_lines(request, rollout, full, briefly=place >= MEMBERS_IN_FULL and not full)
    if request.stack:
        yield from ("", "Its tasks are at:", request.stack.rstrip())
    if len(request.members) > MEMBERS_IN_FULL and not full:
        member = shlex.quote(f"{request.id}-{longest_first[-1].member}")
        yield f"\nFor another member's conversation, give its id, such as {member}."


def _blocked_lines(request: Inspection, blocked: BlockedWorker) -> Iterator[str]:
    culprit = {None: "", request.id: " This request's code is executing."}.get(
        blocked.by, f" The code of request {blocked.by} is executing."
    )
    yield ""
    yield f"BLOCKED: the worker has been silent for {duration(blocked.seconds)}, and its rollouts wait.{culprit}"
    if blocked.stack:
        yield blocked.stack.rstrip()
    if request.members:
        yield "A blocking call belongs in a plain def or in asyncio.to_thread. The worker is killed at stall_timeout."
    else:
        yield (
            "A call such as a regular expression holds Python's interpreter lock, or the worker is stopped or cut off. "
            "It is killed at stall_timeout, and the log then has its stack."
        )


def _member_lines(request: Inspection, rollout: RunningRollout, full: bool, briefly: bool) -> Iterator[str]:
    limit = WHOLE if full else 200 if briefly else SHOWN
    yield f"\n-- {request.id}-{rollout.member}: {rollout.phase}, after {rollout.turns} turn{'s' * (rollout.turns != 1)}"
    yield from (labelled(duration(wait.seconds), _waiting_for(wait), limit) for wait in rollout.waits)
    if briefly:
        return
    if rollout.stack:
        yield labelled("stack", textwrap.dedent(rollout.stack).rstrip(), WHOLE)
    if rollout.left_out:
        yield f"[{rollout.left_out} old messages were too large to send]"
    yield from _conversation_lines("conversation so far", rollout.messages, full)
    for name, messages in rollout.chats.items():
        yield from _conversation_lines(f"chat {name}", messages, full)


def _conversation_lines(title: str, messages: list[Message], full: bool) -> Iterator[str]:
    if messages:
        cut = len(messages) > LAST_MESSAGES and not full
        yield f"- {title}" + (f", the last {LAST_MESSAGES} of {len(messages)} messages (--full shows all)" * cut)
        yield from message_lines(messages[-LAST_MESSAGES:] if cut else messages, WHOLE if full else SHOWN)


def _waiting_for(wait: Wait) -> str:
    detail = wait.detail if isinstance(wait.detail, str | None) else to_json(wait.detail).decode()
    if wait.phase == Phase.TOOL:
        return f"waiting for tool {wait.name}({detail or ''})"
    if wait.phase == Phase.ROLLOUT:
        return f"in {wait.name}" if wait.name else "in the environment's own code"
    if wait.name is None:
        return f"in {wait.phase}"
    kinds: dict[str, str] = {Phase.SCORING: "reward", Phase.SETUP: "the start of"}
    return f"waiting for {kinds.get(wait.phase, wait.phase)} {wait.name}" + (f": {detail}" if detail else "")
