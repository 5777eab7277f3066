"""A worker's account of one attempt, with no secrets and of a bounded size."""

import asyncio
from typing import Any

from ...protocol.codec import pack
from ...protocol.inspection import RunningRollout
from ...protocol.link import AttemptState
from ...protocol.redaction import SHORTEST_IN_REPLY, redacted
from ...protocol.trace import Message
from ...protocol.wording import clip
from ...system.marker import tasks_of
from ...system.tasks import format_task_stacks
from .attempt import RunningAttempt

MAX_TEXT = 100_000  # Characters of one message's text, or of a tool's arguments.
MAX_BYTES = 8 * 2**20  # Of all conversations. A worker serves nobody else while it encodes them.


def describe_attempt(attempt: RunningAttempt, member: int | None, loop: asyncio.AbstractEventLoop) -> AttemptState:
    """Reads the rollouts' state and changes none, so another thread may call it while the event loop is blocked."""
    phases = {number: phase for number, phase in attempt.phases.copy().items() if member in (None, number)}
    model = attempt.model
    secrets = [each for each in (model.api_key, *model.headers.values()) if each] if model else []
    secrets = [secret for secret in secrets if len(secret) >= SHORTEST_IN_REPLY]
    members = []
    for number, phase in phases.items():
        describe = attempt.live.get(number)
        rollout = describe() if describe else RunningRollout(member=number, phase=phase)
        for wait in rollout.waits:
            wait.detail = _shown(wait.detail, secrets)
        room = MAX_BYTES // len(phases) // (1 + len(rollout.chats))
        total = len(rollout.messages) + sum(map(len, rollout.chats.values()))
        rollout.messages = _newest(rollout.messages, room, secrets)
        rollout.chats = {name: _newest(messages, room, secrets) for name, messages in rollout.chats.items()}
        rollout.left_out = total - len(rollout.messages) - sum(map(len, rollout.chats.values()))
        members.append(rollout)
    if any(rollout.stack is not None for rollout in members):
        return AttemptState(members)
    return AttemptState(members, format_task_stacks(tasks_of(attempt.order.attempt, loop)) or None)


def _newest(messages: list[Message], room: int, secrets: list[str]) -> list[Message]:
    kept = []
    for message in reversed(messages):
        shown = _shown(message, secrets)
        if (room := room - len(pack(shown))) < 0:
            break
        kept.append(shown)
    return kept[::-1]


def _shown(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {str(name): _shown(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item, secrets) for item in value]
    if isinstance(value, str):
        return clip(redacted(value, secrets), MAX_TEXT)
    if value is None or isinstance(value, int | float):
        return value
    return f"<{type(value).__name__}>"
