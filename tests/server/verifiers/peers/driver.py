"""Runs in a verifiers release's own interpreter, and works its unmodified client and server for the tests.

It reads one JSON command a line and runs them concurrently. Each answer is a line with the command's `id`.
"""

import asyncio
import json
import os
import site
import sys
import traceback

# The plug-in needs rolloutd's client. Appended, so that the release's own packages come first.
site.addsitedir(sys.argv[1])
commands = os.fdopen(os.dup(0))  # A forked helper closes sys.stdin, and would wait for our lock on it.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import verifiers.v1 as vf  # noqa: E402
from verifiers.v1.clients import EvalClientConfig, TrainClientConfig  # noqa: E402
from verifiers.v1.serve import EnvClient  # noqa: E402
from verifiers.v1.serve.server import EnvServer  # noqa: E402

BY_INDEX = hasattr(EnvClient, "run_rollout")
ARRAYS = {"routed_experts", "sampling_mask", "kept_tokens"}  # Their bytes have no form in JSON.
clients, running, servers = {}, {}, []


def connect(address):
    if address not in clients:
        clients[address] = EnvClient(address)
    return clients[address]


def say(**line):
    print(json.dumps(line, default=repr), file=answers, flush=True)


def load_tasks(taskset):
    return list(vf.load_taskset(vf.taskset_config_type(taskset["id"])(**taskset)))


def plain(stream):
    return stream.tolist() if hasattr(stream, "tolist") else stream


def arrays_of(branch):
    masks = getattr(branch, "sampling_mask", None) or getattr(branch, "kept_tokens", None)
    return {"routing": plain(branch.routed_experts), "masks": masks and [plain(masks.ids), plain(masks.counts)]}


def as_trainer_sees(trace):
    """Through verifiers' own properties, which are what prime-rl reads."""
    return {
        "reward": trace.reward,
        "failed": trace.has_error,
        "turns": trace.num_turns,
        "truncated": trace.is_truncated,
        "output_tokens": trace.num_output_tokens,
        "samples": [
            {"ids": plain(b.token_ids), "mask": plain(b.sampled_mask), "logprobs": plain(b.logprobs)}
            for b in trace.branches
        ],
        "arrays": list(map(arrays_of, trace.branches)),
        "record": trace.model_dump(mode="json", exclude={"nodes": {"__all__": ARRAYS}}),
    }


async def serve(address, config=None, classic=None):
    if classic:
        from verifiers.v1.legacy import LegacyEnvServer

        server = LegacyEnvServer(classic, address=address)
    elif BY_INDEX:
        from verifiers.v1.env import EnvConfig

        server = EnvServer(EnvConfig.model_validate(config), address)
    else:
        from verifiers.v1.utils.loaders import resolve_env_config

        server = EnvServer(resolve_env_config(config), address)
    servers.append(asyncio.create_task(server.run()))


async def wait(address, timeout):
    await connect(address).wait_for_server_startup(timeout=timeout)


async def info(address):
    return (await connect(address).info()).model_dump()


async def run(address, client, model, task, taskset=None, n=None, sampling=None, changes=None, watch=None):
    kind = TrainClientConfig if client.get("type") == "train" else EvalClientConfig
    request = {"client": kind(**client), "model": model, "sampling": vf.SamplingConfig(**sampling or {})}
    env = connect(address)
    if BY_INDEX:
        traces = await env.run_group(task, n, **request) if n else [await env.run_rollout(task, **request)]
        return {"ok": not any(t.has_error for t in traces), "traces": [as_trainer_sees(t) for t in traces]}
    own = load_tasks(taskset)[task]
    if watch:
        request["on_delta"] = lambda delta: say(watch=watch, delta=delta)
    episode = await env.run(task_data=own.data.model_dump(mode="json") | (changes or {}), **request)
    return {
        "ok": episode.ok,
        "same_task": (episode.task.key, episode.task.hash) == (own.key, own.hash),
        "head": episode.model_dump(mode="json", exclude={"traces"}),
        "traces": [as_trainer_sees(trace) for trace in episode.traces],
    }


async def cancel(target):
    running[target].cancel()


async def obey(id, command, **arguments):
    try:
        say(id=id, value=await globals()[command](**arguments))
    except asyncio.CancelledError:
        say(id=id, error="cancelled")
    except Exception as error:
        traceback.print_exc()
        say(id=id, error=f"{type(error).__name__}: {error}")


async def main():
    while line := await asyncio.to_thread(commands.readline):
        command = json.loads(line)
        running[command["id"]] = asyncio.create_task(obey(**command))


asyncio.run(main())
