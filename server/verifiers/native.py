"""Answers stock clients from whatever gives native traces."""

from collections.abc import Awaitable, Callable

from ...protocol.errors import BadRequest
from ...protocol.job import Job
from ...protocol.messages import EnvInfo, RunRequest
from ...protocol.trace import Trace, TraceError
from ..worker.host import Call, Reply
from .secrets import Secrets
from .to_stock import episode_bodies, prompt_text, task_02, trace_02
from .wire import V02, Record, delta_frames, id_bytes, pack, read_request, reply_frames, succeeded, task_hash

PLUGIN_INDEX = "rolloutd_task"  # The field in which the taskset plug-in keeps a task's index.
# What every stock task has. The first are settings for verifiers itself; the others may also be a native task's fields.
STOCK_SETTINGS = {"idx", "timeout", "resources", "network_allow", "network_block", "artifacts", "artifact_max_bytes"}
STOCK_OPTIONAL = {"id", "name", "description", "prompt", "system_prompt", "image", "workdir", "agent_user", "skills"}


class StockCalls:
    def __init__(
        self,
        info: EnvInfo,
        task_fields: Callable[[int], Record],
        run: Callable[[Job], Awaitable[list[Trace]]],
        secrets: Secrets,
    ) -> None:
        self._info = info
        self._task_fields = task_fields
        self._run = run
        self._secrets = secrets

    async def answer(self, call: Call) -> Reply:
        assert call.dialect is not None
        request = read_request(call.payload, call.dialect)
        job = call.start_job(RunRequest(self._secrets.model_of(request), request.flat_sampling()))
        request_id = id_bytes(call.header.id)
        if call.dialect == V02:
            task = task_02(job.task_idx or 0, self._task_fields(job.task_idx or 0))
            traces = await self._run_for_training(job)
            records = [trace_02(trace, task, self._info.reward_weights) for trace in traces]
            body = pack(succeeded(traces=records) if job.grouped else succeeded(trace=records[0]))
            return Reply(reply_frames(V02, request_id, body), traces)
        data = request.task_data or {}
        self._choose_task(job, data)
        identity = task_hash(data)
        task = {"type": "Task", "data": data, "key": identity, "hash": identity}
        traces = await self._run_for_training(job)
        delta, body = episode_bodies(call.dialect, traces[0], task, self._info.reward_weights, request.model)
        if delta is not None:
            call.emit(delta_frames(request_id, delta))
        return Reply(reply_frames(call.dialect, request_id, body), traces)

    def _choose_task(self, job: Job, data: Record) -> None:
        name = self._info.name
        if self._info.requires_group_scoring:
            raise BadRequest(f"{name} scores whole groups, which only the native client and verifiers-0.2 can ask for")
        idx = data.get(PLUGIN_INDEX)
        if idx is None:
            job.request.task = _own_fields(data)
            return
        if type(idx) is not int or not 0 <= idx < self._info.num_tasks:
            raise BadRequest(f"there is no task {idx!r:.40}: {name} has {self._info.num_tasks}. Restart the trainer.")
        prompt = prompt_text(self._task_fields(idx))
        if data.get("prompt") != (prompt and prompt.encode(errors="replace").decode()):
            raise BadRequest(f"task {idx} of {name} has changed since the trainer listed it. Restart the trainer.")
        job.task_idx = idx

    async def _run_for_training(self, job: Job) -> list[Trace]:
        traces = await self._run(job)
        if job.request.model.tokens:
            for trace in traces:
                # A stock trace cannot say why it has no tokens, and the trainer would skip it in silence.
                if trace.error is None and not trace.token_rows and any(turn.trained for turn in trace.turns):
                    trace.fail(
                        TraceError("model", f"the rollout has no token data: {trace.no_tokens}", code="model_tokens")
                    )
        return traces


def _own_fields(data: Record) -> Record:
    """The fields of a task from a taskset of the trainer's own, for a native task with the same ones."""
    return {
        name: value
        for name, value in data.items()
        if name not in STOCK_SETTINGS and not (name in STOCK_OPTIONAL and value in (None, []))
    }
