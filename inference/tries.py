"""The tries of one model call: when each may start, which engine gets it, and which faults earn another."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any
from urllib.parse import quote

from ..protocol.clock import Clock
from ..protocol.job import Job
from ..protocol.link import Quota
from ..protocol.messages import ModelSpec
from .completion import Unfinished
from .endpoint import ModelEndpoint
from .faults import ModelFailure
from .outage import LONGEST_PAUSE, Outage, jitter
from .transport import NETWORK_FAULTS, ModelLink, Pool

_BEFORE_DEADLINE = 0.05  # Seconds. A call that gives up first can name the endpoint's fault as the cause.


class Tries:
    """Use it as `while True: async with tries as link: return await link.fetch(...)`.

    Entering waits through a pause, an outage and the endpoint's limits, with the rollout's `clock` stopped. Leaving
    swallows a fault if the call may try again. With no `endpoints`, the client generates.
    """

    __slots__ = (
        *("_changes", "_clock", "_endpoint", "_endpoints", "_fault", "_give_up", "_job", "_link", "_model", "_moves"),
        *("_began", "_permit", "_pool", "_retries", "_tries", "discarded"),
    )

    def __init__(
        self, pool: Pool, job: Job, clock: Clock, model: ModelSpec, endpoints: Sequence[ModelEndpoint]
    ) -> None:
        self._pool, self._job, self._clock, self._model, self._endpoints = pool, job, clock, model, endpoints
        self._endpoint = endpoints[0] if endpoints else None
        self._fault: ModelFailure | None = None  # Of the last try, unless a weight update explains it.
        self._give_up: float | None = None  # Set while it waits through an outage. On the trainer's clock.
        self._permit: AbstractAsyncContextManager[None] | None = None
        self._tries = self._retries = self._moves = 0
        self.discarded = 0  # Tokens of tries that the engine ended early.

    async def __aenter__(self) -> ModelLink:
        pool, job, model, trainer = self._pool, self._job, self._model, self._job.trainer
        if self._fault or pool.outages or trainer.paused or len(self._endpoints) > 1 or model.concurrency or model.rate:
            with self._clock.stopped():
                await self._wait()
        endpoint, is_policy = self._endpoint, model is job.request.model
        headers = endpoint.headers if endpoint else {}
        if is_policy and endpoint:
            # Headers, because strict endpoints refuse unknown fields in a body. SGLang's routers read the others.
            key = quote(job.id, errors="replace")  # The whole group's, as its members share a prompt.
            headers = {**headers, "x-session-id": key, "x-sgl-routing-key": key, "x-smg-routing-key": key}
        self._link = ModelLink(pool, endpoint, headers, job.version_in_force if is_policy else None)
        self._changes, self._began = trainer.changes, trainer.clock.now()
        trainer.call_began()
        return self._link

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._job.trainer.call_ended()
        self._link.close()
        if self._permit:
            await self._release_permit()
        if error is None:
            if self._pool.outages and (outage := self._outage()):
                outage.note_answer()
            return False
        fault = self._link.network_fault(error) if isinstance(error, NETWORK_FAULTS) else error
        self.discarded += fault.tokens if isinstance(fault, Unfinished) else 0
        if isinstance(fault, ModelFailure) and fault.retryable and not self._link.committed:
            self._judge(fault)
            self._pool.counts["retries"] += 1
            return True
        if fault is not error:
            raise fault from None
        return False

    def check_current(self) -> None:
        """End a try that has waited for something, if the trainer has paused or changed its weights meanwhile."""
        if self._changes != self._job.trainer.changes:
            raise ModelFailure("the weights are changing", "model_unavailable", retryable=True)

    def held_by(self) -> str | None:
        """Why the call is not at the engine, or may not be. For `inspect`."""
        outage, model = self._outage(), self._model
        if fault := self._fault or (outage and outage.fault):
            return f"it is being retried after: {fault}"
        if hasattr(self, "_link") and (self._permit or not (model.concurrency or model.rate)):
            return None
        if self._job.trainer.paused:
            return "its trainer has paused"
        return "it waits under the model's concurrency or rate" if model.concurrency or model.rate else None

    def _outage(self) -> Outage | None:
        return self._pool.outages.get(self._endpoint) if self._endpoint else None

    def _is_patient(self) -> bool:
        """Whether the call waits through an outage. At an address that has never answered, a fault is likely a typo."""
        pool = self._pool
        known = not self._endpoints or any(endpoint.name in pool.answered for endpoint in self._endpoints)
        return known and pool.settings.patience > 0

    def _judge(self, fault: ModelFailure) -> None:
        """Note a fault that another try could mend. Raises if the call has used up its retries or its patience."""
        pool, trainer = self._pool, self._job.trainer
        self._tries += 1
        if fault.progressed or self._changes != trainer.changes:
            self._fault, self._give_up, self._retries = None, None, 0
            return
        self._fault = fault
        if fault.outage and self._endpoint:
            pool.outage_of(self._endpoint).note_fault(fault)
        # An API that limits its rate refuses at once, and may take long over the first calls that it accepts.
        limited = fault.rate_limited and pool.settings.patience > 0 and self._link.others_were_accepted
        if fault.outage and (self._is_patient() or limited):
            now, patience = trainer.clock.now(), pool.settings.patience
            was_back = now - self._began > patience / 2 and not fault.slow  # It sampled for long, so this is a new one.
            if was_back or self._give_up is None:
                self._give_up = now + patience
            return
        self._give_up = None
        if self._moves < len(self._endpoints) - 1 and self._endpoint not in self._live_endpoints():
            self._moves += 1
            return
        self._retries += 1
        allowed = pool.settings.retry_limit
        if self._retries > (min(allowed, 1) if fault.slow and not self._is_known() else allowed):
            raise self._failure(fault, "see model.retries")

    def _is_known(self) -> bool:
        return self._endpoint is not None and self._endpoint.name in self._pool.answered

    async def _wait(self) -> None:
        trainer = self._job.trainer
        if not await self._choose_engine() and self._fault:
            await self._back_off(self._fault)
        while True:
            await trainer.wait_until_resumed()
            if not await self._wait_through_outage():
                await self._choose_engine()
                continue
            await self._take_permit()
            if not trainer.paused:
                return
            await self._release_permit()  # Other clients may share the limit.

    def _live_endpoints(self) -> Sequence[ModelEndpoint]:
        outages = self._pool.outages
        return [e for e in self._endpoints if e not in outages or not outages[e].engine_is_dead] or self._endpoints

    async def _choose_engine(self) -> bool:
        """Take the group's engine, which changes only if it has died. Says whether that is another one than before."""
        if len(self._endpoints) < 2:
            return False
        before, by_name = self._endpoint, {endpoint.name: endpoint for endpoint in self._endpoints}
        live = tuple(endpoint.name for endpoint in self._live_endpoints())
        self._endpoint = by_name[await self._job.choose_engine(tuple(by_name), live)]
        return self._endpoint is not before

    async def _back_off(self, fault: ModelFailure) -> None:
        settings, outage, now = self._pool.settings, self._outage(), self._job.trainer.clock.now()
        patient = self._give_up is not None
        longest = min(settings.max_backoff, LONGEST_PAUSE) if patient else settings.max_backoff
        backoff = min(settings.backoff * 2 ** min((self._tries if patient else self._retries) - 1, 30), longest)
        wait = fault.retry_after + backoff * jitter.uniform(0.5, 1)
        if self._job.deadline is not None and now + wait >= self._job.deadline - _BEFORE_DEADLINE:
            raise self._failure(fault, f"a retry in {wait:.1f} s would miss the deadline")
        if self._give_up is not None and now + wait >= self._give_up:
            raise self._failure(fault, self._out_of_patience())
        if not (patient and outage and outage.holds_calls and self._is_patient()):
            await _counted(outage, asyncio.sleep(wait))

    async def _wait_through_outage(self) -> bool:
        """False if the call should first look for another engine."""
        outage, clock, deadline = self._outage(), self._job.trainer.clock, self._job.deadline
        if not (outage and outage.fault and outage.holds_calls and self._is_patient()):
            return True
        self._give_up = self._give_up or clock.now() + self._pool.settings.patience
        late = deadline is not None and deadline - _BEFORE_DEADLINE < self._give_up
        limit = deadline - _BEFORE_DEADLINE if deadline and late else self._give_up
        if not clock.wait_for(limit):
            raise self._failure(outage.fault, "it was not back by the deadline" if late else self._out_of_patience())
        with suppress(TimeoutError):
            async with clock.timeout_at(min(limit, clock.now() + LONGEST_PAUSE) if len(self._endpoints) > 1 else limit):
                await _counted(outage, outage.wait_for_turn())
                return True
        return False

    async def _take_permit(self) -> None:
        model = self._model
        if model.concurrency or model.rate:
            name = f"model {self._endpoint.name if self._endpoint else model.name}"
            permit = self._pool.gate(Quota(name, model.concurrency, model.rate))
            await permit.__aenter__()
            self._permit = permit

    async def _release_permit(self) -> None:
        permit, self._permit = self._permit, None
        if permit:
            await permit.__aexit__(None, None, None)

    def _out_of_patience(self) -> str:
        return f"it was not back within {self._pool.settings.patience:g} s, the model.outage_timeout"

    def _failure(self, fault: ModelFailure, why: str) -> ModelFailure:
        return ModelFailure(f"{fault} (attempt {max(self._tries, 1)}; {why})", fault.code, retryable=True)


async def _counted(outage: Outage | None, wait: Any) -> None:
    """Wait as one of the calls that `status` shows for the outage."""
    if outage:
        outage.waiting += 1
    try:
        await wait
    finally:
        if outage:
            outage.waiting -= 1
