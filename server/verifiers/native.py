"""Answers stock clients from whatever gives native traces."""

from collections.abc import Awaitable, Callable

import msgspec

from ...protocol.errors import BadRequest
from ...protocol.job import Job
from ...protocol.messages import EnvInfo, RunRequest
from ...protocol.trace import Phase, Trace, TraceError, has_several_rewards
from ..config import WorkerSpec
from ..host import Attempt
from .guards import Secrets
from .to_stock import episode_bodies, prompt_text, task_02, trace_02
from .wire import Record, across_040, delta_frames, is_after_040, pack, read_request, task_hash

PLUGIN_INDEX = "rolloutd_task"  # The field in which the taskset plug-in keeps a task's index.
USE_PLUGIN = "To run the daemon's own tasks, give the trainer the taskset `rolloutd-taskset`."
# What every stock task has. The first are settings for verifiers itself; the others may also be a native task's fields.
STOCK_SETTINGS = {"idx", "timeout", "resources", "network_allow", "network_block", "artifacts", "artifact_max_bytes"}
STOCK_OPTIONAL = {"id", "name", "description", "prompt", "system_prompt", "image", "workdir", "agent_user", "skills"}


class StockClients:
    """`play` runs a job, and reports a native trace for each member."""

    def __init__(
        self,
        spec: WorkerSpec,
        info: EnvInfo,
        fields_of: Callable[[int], Record],
        play: Callable[[Job], Awaitable[None]],
    ) -> None:
        self.secrets = Secrets(spec.secrets, spec.run_dir)
        self._info = info
        self._fields_of = fields_of
        self._play = play

    async def run(self, attempt: Attempt, fields: Record | None = None) -> None:
        """`fields` are those of the task to run, if they are not the ones that a native task would have."""
        dialect, idx = attempt.dialect, attempt.header.task
        assert dialect is not None
        stock = read_request(attempt.payload, dialect)
        request = RunRequest(self.secrets.model_of(stock), stock.flat_sampling())
        task = self._episode_task(attempt, request, stock.task_data or {}) if idx is None else {}
        request.task = fields or request.task

        def encode(trace: Trace) -> bytes:
            # A stock trace cannot say why it has no tokens, and the trainer would skip it in silence.
            if request.model.tokens and not trace.token_rows and any(turn.trained for turn in trace.turns):
                trace.fail(TraceError(Phase.MODEL, f"there is no token data: {trace.no_tokens}", code="model_tokens"))
            if idx is not None:
                if has_several_rewards(trace):
                    cause = "its chats have different rewards, which needs a client of verifiers 0.3 or later"
                    trace.fail(TraceError(Phase.SCORING, cause, code="bad_reward"))
                return pack(trace_02(trace, task_02(idx, self._fields_of(idx)), self._info.reward_weights))
            deltas, body = episode_bodies(dialect, trace, task, self._info.reward_weights, stock.model)
            for delta in deltas:
                attempt.emit(delta_frames(attempt.header.id, delta))
            return body

        try:
            await self._play(attempt.start_job(request, encode))
        except BadRequest as error:
            # Running our task of the same index instead would train on one that the trainer did not choose.
            if str(error).startswith("the task does not fit"):
                raise BadRequest(f"{error} {USE_PLUGIN}") from None
            raise

    def _episode_task(self, attempt: Attempt, request: RunRequest, data: Record) -> Record:
        """Point the request at the task that a 0.3 or 0.4 client sent, and give the task as its reply must name it."""
        if self._info.requires_group_scoring:
            raise BadRequest(
                f"{self._info.name} scores whole groups, which only the native client and verifiers-0.2 can ask for"
            )
        if PLUGIN_INDEX in data:
            attempt.header = msgspec.structs.replace(attempt.header, task=self._listed_task(data))
        else:
            request.task = _own_fields(data)
        identity = task_hash(data)
        return {"type": "Task", "data": data, "key": identity, "hash": identity}

    def _listed_task(self, data: Record) -> int:
        idx, name, count = data[PLUGIN_INDEX], self._info.name, self._info.num_tasks
        if type(idx) is not int or not 0 <= idx < count:
            raise BadRequest(f"there is no task {idx!r:.40}: {name} has {count}. Restart the trainer.")
        prompt = prompt_text(self._fields_of(idx))
        if data.get("prompt") != (prompt and prompt.encode(errors="replace").decode()):
            raise BadRequest(f"task {idx} of {name} has changed since the trainer listed it. Restart the trainer.")
        return idx


def _own_fields(data: Record) -> Record:
    """The fields of a task from a taskset of the trainer's own, for a native task with the same ones."""
    return {
        name: value
        for name, value in (across_040(data) if is_after_040(data) else data).items()
        if name not in STOCK_SETTINGS and not (name in STOCK_OPTIONAL and value in (None, []))
    }
