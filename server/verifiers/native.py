"""Answers stock clients from whatever gives native traces."""

from typing import Protocol

import msgspec

from ...protocol.errors import BadRequest
from ...protocol.messages import EnvInfo, RunRequest
from ...protocol.trace import Trace, TraceError
from ..host import Call, Reply
from ..worker.spec import WorkerSpec
from .secrets import Secrets
from .to_stock import episode_bodies, prompt_text, task_02, trace_02
from .wire import Record, delta_frames, id_bytes, pack, read_request, reply_frames, succeeded, task_hash

PLUGIN_INDEX = "rolloutd_task"  # The field in which the taskset plug-in keeps a task's index.
USE_PLUGIN = "To run the daemon's own tasks, give the trainer the taskset `rolloutd-taskset`."
# What every stock task has. The first are settings for verifiers itself; the others may also be a native task's fields.
STOCK_SETTINGS = {"idx", "timeout", "resources", "network_allow", "network_block", "artifacts", "artifact_max_bytes"}
STOCK_OPTIONAL = {"id", "name", "description", "prompt", "system_prompt", "image", "workdir", "agent_user", "skills"}


class Tasks(Protocol):
    def task_fields(self, idx: int) -> Record: ...


class TraceSource(Protocol):
    spec: WorkerSpec
    info: EnvInfo

    @property
    def loaded(self) -> Tasks: ...

    async def traces(self, call: Call, request: RunRequest) -> list[Trace]: ...


class StockClients:
    def __init__(self, host: TraceSource) -> None:
        self.secrets = Secrets(host.spec.secrets, host.spec.run_dir)
        self._host = host
        self._info = host.info

    async def run(self, call: Call) -> Reply:
        assert call.dialect is not None
        stock = read_request(call.payload, call.dialect)
        request = RunRequest(self.secrets.model_of(stock), stock.flat_sampling())
        request_id, weights = id_bytes(call.header.id), self._info.reward_weights
        if (idx := call.header.task) is not None:
            traces = await self._traces(call, request)
            task = task_02(idx, self._host.loaded.task_fields(idx))
            records = [trace_02(trace, task, weights) for trace in traces]
            body = succeeded(traces=records) if call.header.method == "run_group" else succeeded(trace=records[0])
            return Reply(reply_frames(call.dialect, request_id, pack(body)), traces)
        data = stock.task_data or {}
        if self._info.requires_group_scoring:
            raise BadRequest(
                f"{self._info.name} scores whole groups, which only the native client and verifiers-0.2 can ask for"
            )
        if PLUGIN_INDEX in data:
            call.header = msgspec.structs.replace(call.header, task=self._listed_task(data))
        else:
            request.task = _own_fields(data)
        identity = task_hash(data)
        task = {"type": "Task", "data": data, "key": identity, "hash": identity}
        try:
            traces = await self._traces(call, request)
        except BadRequest as error:
            # Running our task of the same index instead would train on one that the trainer did not choose.
            if str(error).startswith("the task does not fit"):
                raise BadRequest(f"{error} {USE_PLUGIN}") from None
            raise
        delta, body = episode_bodies(call.dialect, traces[0], task, weights, stock.model)
        if delta is not None:
            call.emit(delta_frames(request_id, delta))
        return Reply(reply_frames(call.dialect, request_id, body), traces)

    def _listed_task(self, data: Record) -> int:
        idx, name, count = data[PLUGIN_INDEX], self._info.name, self._info.num_tasks
        if type(idx) is not int or not 0 <= idx < count:
            raise BadRequest(f"there is no task {idx!r:.40}: {name} has {count}. Restart the trainer.")
        prompt = prompt_text(self._host.loaded.task_fields(idx))
        if data.get("prompt") != (prompt and prompt.encode(errors="replace").decode()):
            raise BadRequest(f"task {idx} of {name} has changed since the trainer listed it. Restart the trainer.")
        return idx

    async def _traces(self, call: Call, request: RunRequest) -> list[Trace]:
        traces = await self._host.traces(call, request)
        for trace in traces if request.model.tokens else ():
            # A stock trace cannot say why it has no tokens, and the trainer would skip it in silence.
            if trace.error is None and not trace.token_rows and any(turn.trained for turn in trace.turns):
                trace.fail(TraceError("model", f"there is no token data: {trace.no_tokens}", code="model_tokens"))
        return traces


def _own_fields(data: Record) -> Record:
    """The fields of a task from a taskset of the trainer's own, for a native task with the same ones."""
    return {
        name: value
        for name, value in data.items()
        if name not in STOCK_SETTINGS and not (name in STOCK_OPTIONAL and value in (None, []))
    }
