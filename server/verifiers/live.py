"""What `inspect` can show of a hosted rollout: the conversations that verifiers has so far, and our own model calls."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from ...inference.session import Session
from ...protocol.inspection import RunningRollout, Wait
from ...protocol.job import Job
from ...protocol.trace import Message, Phase
from ...system.weak_context import WeakContextVar
from .to_native import native_message
from .wire import Record

ReadTraces = Callable[[], list[Record]]  # The stock traces of one rollout, so far. Only their `nodes` are needed.


class LiveRollouts:
    """The members of a job that one call into verifiers runs. Make it in the task that makes that call."""

    def __init__(self, job: Job, members: Sequence[int]) -> None:
        self.readers: list[ReadTraces] = []  # One for each member, in the order in which verifiers starts them.
        self.sessions: Callable[[], list[Session]] = list  # With the relay.
        self._alone, self._since = len(members) == 1, time.monotonic()
        for place, member in enumerate(members):
            job.live[member] = partial(self._describe, member, place)
        _current.set(self)

    def _describe(self, member: int, place: int) -> RunningRollout:
        rollout = RunningRollout(member=member, phase=Phase.ROLLOUT)
        # Members that are scored together have one agent each. A session also has the prompt that is being answered.
        if sessions := self.sessions() if self._alone else self.sessions()[place : place + 1]:
            agents = [RunningRollout(member=member, phase=Phase.ROLLOUT) for _ in sessions]
            for session, agent in zip(sessions, agents, strict=True):
                session.describe(agent)
            rollout.waits = [wait for agent in agents for wait in agent.waits]
            rollout.turns, conversations = sum(agent.turns for agent in agents), [agent.messages for agent in agents]
        else:
            readers = self.readers[-1:] if self._alone else self.readers[place : place + 1]  # A retry adds one.
            traces = [stock["nodes"] for read in readers for stock in read()]
            rollout.turns = sum(bool(node.get("sampled")) for nodes in traces for node in nodes)
            conversations = list(map(_newest_path, traces))
        rollout.messages = conversations[-1] if conversations else []
        rollout.chats = {f"agent {number}": messages for number, messages in enumerate(conversations[:-1], 1)}
        rollout.phase = Phase.MODEL if rollout.waits else Phase.ROLLOUT
        rollout.waits = rollout.waits or [Wait(Phase.ROLLOUT, time.monotonic() - self._since, "verifiers")]
        return rollout


_current = WeakContextVar[LiveRollouts]("rolloutd_live")


def show(read: ReadTraces) -> None:
    """Call as each rollout starts."""
    if live := _current.get():
        live.readers.append(read)


def _newest_path(nodes: list[Record]) -> list[Message]:
    messages, index = [], len(nodes) - 1 if nodes else None
    while index is not None:
        messages.append(native_message(nodes[index]["message"]))
        index = nodes[index].get("parent")
    return messages[::-1]
