"""Shorthands for this package's tests."""

from contextlib import asynccontextmanager

from rolloutd.inference.engine import Inference
from rolloutd.inference.settings import InferenceSettings
from rolloutd.protocol.job import Job
from rolloutd.protocol.messages import Budgets, ModelSpec, RunRequest
from rolloutd.protocol.trace import Trace


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def open_session(inference, model, *, sampling=None, budgets=None, trace=None, id="job", **job):
    if not isinstance(model, ModelSpec):
        model = ModelSpec("policy", model.url)
    inference.check(model)
    trace = trace or Trace(id="rollout-1")
    return inference.session(Job(id, RunRequest(model, sampling or {}), **job), trace, budgets or Budgets()), trace


@asynccontextmanager
async def worker(**settings):
    inference = Inference(InferenceSettings(**{"backoff": 0.001, **settings}))
    try:
        yield inference
    finally:
        await inference.aclose()


@asynccontextmanager
async def rollout(model, *, settings=None, **options):
    """Gives a session and its trace, which is finished on leaving. `model` is a ModelSpec or a test server."""
    async with worker(**settings or {}) as inference:
        session, trace = open_session(inference, model, **options)
        yield session, trace
        session.finish()


async def drain(session, messages, **options):
    """Make a streamed call. Gives each pair of reasoning and text that its reader got."""
    pieces = []

    async def emit(reasoning, text):
        pieces.append((reasoning, text))

    await session.complete(messages, emit=emit, **options)
    return pieces
