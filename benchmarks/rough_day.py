"""Long rollouts through weight updates, an engine's restart, killed workers, a poison task and a cut connection.

It counts what reaches the trainer, and fails if rolloutd breaks a promise. The seed fixes the tasks, their delays and
the order of the faults, but not how they interleave.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.inference.families import build

from .__main__ import prepare
from .figures import WrongWork, require
from .rough.audit import Assignment, Audit, Delivery, TokenLedger, audit
from .rough.faults import Cable, Engines
from .rough.sides import SIDES, ServedPolicy, Side

TURNS_BETWEEN_UPDATES = 4  # For each rollout that is running.


@dataclass(frozen=True)
class Size:
    rollouts: int
    in_flight: int
    most_turns: int
    token_seconds: float
    update_seconds: float  # For which the engines answer 503.
    outage_seconds: float  # For which an engine is dead, or the connection cut.
    updates_between_faults: int


LONG, SHORT = Size(384, 256, 100, 0.03, 1, 4, 2), Size(96, 96, 30, 0.012, 0.3, 1.5, 1)


def assignments(size: Size, rng: random.Random) -> Iterator[Assignment]:
    first = 2 * rng.randrange(10**6)
    for seed in range(first, first + size.rollouts):
        yield Assignment(seed, round(20 * (size.most_turns / 20) ** rng.random()))


class Day:
    def __init__(self, side: Side, engines: Engines, cable: Cable, ledger: TokenLedger, size: Size, seed: int) -> None:
        self.results: dict[Assignment, Delivery] = {}
        self._side, self._engines, self._cable, self._ledger, self._size = side, engines, cable, ledger, size
        self._rng = random.Random(seed)
        self._tasks = iter(list(assignments(size, self._rng)))
        self._faults = [self._kill_worker, self._kill_worker, self._poison, self._restart_engine, self._cut]
        self._rng.shuffle(self._faults)
        self._weights = asyncio.Lock()  # Held by whoever pauses or resumes an engine.

    async def live(self) -> None:
        await self._side.resume()
        async with asyncio.TaskGroup() as group:
            lanes = asyncio.gather(*(group.create_task(self._lane()) for _ in range(self._size.in_flight)))
            while await self._some_turns(lanes):
                await self._update_weights()
                if self._faults and (self._side.policy.version - 1) % self._size.updates_between_faults == 0:
                    await asyncio.sleep(self._rng.random() * self._size.update_seconds)
                    fault = self._faults.pop()
                    print(f"{self._side.name}: {fault.__name__[1:]}, {len(self.results)} have ended", file=sys.stderr)
                    group.create_task(fault())
        require(not self._faults, "the work ended before the faults did", {r.error for r in self.results.values()})

    async def _lane(self) -> None:
        for task in self._tasks:
            self.results[task] = await self._side.run(task)

    async def _some_turns(self, lanes: asyncio.Future[list[None]]) -> bool:
        """Wait for the next update, which goes by turns so that a slow server gets no more. False at the end."""
        seeds = []
        while not lanes.done():
            seeds += [answer.seed for answer in self._ledger.read() if answer.finish_reason == "stop"]
            if len(seeds) >= TURNS_BETWEEN_UPDATES * max(len(set(seeds)), 8):
                return True
            await asyncio.sleep(0.05)
        return False

    async def _update_weights(self) -> None:
        async with self._weights:
            if self._side.policy.version % 2:  # Every other time, the server learns of it from the engines first.
                await self._side.pause(wait=False)
            await self._engines.pause()
            await asyncio.sleep(self._size.update_seconds)
            await self._side.pause(wait=True)
            self._side.policy.version += 1
            await self._engines.resume(self._side.policy.version)
            await self._side.resume()

    async def _kill_worker(self) -> None:
        await self._side.kill_worker(random.Random(self._side.policy.version))

    async def _poison(self) -> None:
        task = Assignment(0, 20, poison=True)
        self.results[task] = await self._side.run(task)

    async def _restart_engine(self) -> None:
        async with self._weights:
            await self._engines.kill(1)
        await asyncio.sleep(self._size.outage_seconds)
        await self._engines.start(1)
        async with self._weights:
            await self._engines.admit(1, self._side.policy.version)

    async def _cut(self) -> None:
        self._cable.cut()
        await asyncio.sleep(self._size.outage_seconds)
        await self._cable.plug()


async def measure(kind: type[Side], tokenizer: str, size: Size, seed: int) -> tuple[Audit, dict[str, str]]:
    """The audit, and the side's column of the table."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        ledger = TokenLedger(Path(folder, "ledger"))
        engines = Engines(tokenizer, ledger, size.token_seconds)
        side = kind(ServedPolicy(engines.urls, tokenizer))
        cable = Cable(side.server.address)
        await cable.plug()
        with side.server:
            async with engines.running(), side.connected(cable.address):
                began, day = time.monotonic(), Day(side, engines, cable, ledger, size, seed)
                await day.live()
                seconds = time.monotonic() - began
        cable.cut()
        ledger.read()
    found = audit(ledger.answers, day.results)
    return found, column(found) | {"weight updates": f"{side.policy.version}", "seconds": f"{seconds:.0f}"}


def column(found: Audit) -> dict[str, str]:
    causes = ", ".join(f"{count} {cause}" for cause, count in found.failures.most_common())
    return {
        "innocent rollouts that failed": f"{found.failures.total()} of {found.rollouts}" + (causes and f" ({causes})"),
        "tokens that the engines returned": f"{found.returned:,}",
        "reached the trainer exactly once": f"{found.once:,} ({found.once / found.returned:.2%})",
        "of those, with a wrong version": f"{found.wrong_version:,}",
        "of those, with no version": f"{found.no_version:,}",
        "tokens repeated or out of place": f"{found.repeated + found.foreign:,}",
        "aborted turns scored as whole": f"{found.cut_turns:,}",
        "the poison task": str(found.poison),
        "calls aborted": f"{found.aborts:,}",
        "calls refused with 503": f"{found.refusals:,}",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rough_day", description=__doc__)
    parser.add_argument("sides", nargs="*", metavar="SIDE", help=f"{', '.join(SIDES)}; all of them by default")
    parser.add_argument("--short", action="store_true", help="96 rollouts of 20 to 30 turns, on quicker engines")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := [side for side in args.sides if side not in SIDES]:
        parser.error(f"there is no side {unknown[0]!r}. Choose from {', '.join(SIDES)}")
    prepare("benchmarks.rough_day")

    columns, broken = {}, []
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        tokenizer = build(Path(folder))["chatml"].name_or_path
        for side in args.sides or SIDES:
            try:
                found, cells = asyncio.run(measure(SIDES[side], tokenizer, SHORT if args.short else LONG, args.seed))
            except WrongWork as error:
                sys.exit(f"{side}: {error}")
            columns[SIDES[side].name] = cells
            print(f"{SIDES[side].name}: {cells}", file=sys.stderr)  # The table comes only after the slow peers.
            broken += found.broken_promises() if side == "rolloutd" else []
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for row in cells:
        print(f"| {row} |", " | ".join(cells[row] for cells in columns.values()), "|")
    if broken:
        sys.exit(f"rolloutd: {'; '.join(broken)}")


if __name__ == "__main__":
    main()
