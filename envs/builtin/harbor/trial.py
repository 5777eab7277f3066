"""One rollout of a task: for each step its set-up, the policy's turn, and its verifier."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from statistics import fmean

from ....inference.session import CONTEXT_OVERFLOW, MAX_SECONDS
from ....protocol.errors import Failure, SetupError
from ....protocol.trace import Message, Phase
from ....runtimes import Sandbox
from ....runtimes.users import UnknownUser
from ...rollout import Rollout
from ...tools.terminal import Terminal, TerminalTools
from . import verifier
from .boxes import (
    CHORE_TIMEOUT,
    acting_as,
    check_users,
    open_box,
    output_of,
    put,
    root_of,
    scratch_folder,
    setup_failure,
    wait_until_healthy,
)
from .catalog import HarborTask
from .options import HarborOptions
from .plan import SOLUTION, StepPlan, TaskPlan
from .planner import fill_variables
from .verifier import NoVerdict, Obstructed, Verdict

SCRIPT_TIMEOUT = 3600  # For a setup.sh, and for a solution whose task sets no limit.


class Trial:
    """The last step that the policy began is graded by `finish`, which runs however the rollout was cut short."""

    _box: Sandbox

    def __init__(self, task: HarborTask, plan: TaskPlan, options: HarborOptions, r: Rollout) -> None:
        self._task, self._plan, self._options, self._r = task, plan, options, r
        self._open = AsyncExitStack()  # The policy's sandbox, and its terminals.
        self._ungraded: StepPlan | None = None
        self._verdicts: list[Verdict] = []  # Each has the key "reward".
        self._no_verdict: tuple[StepPlan, NoVerdict] | None = None  # It ends the trial.
        r.scope.on_teardown(self._open.aclose)

    async def play(self) -> None:
        r, steps = self._r, self._plan.steps
        not_the_policys_time = r.scope.session.clock.stopped
        r.info["task"] = self._task.name
        with not_the_policys_time():
            await self._start()
        for step in steps:
            with not_the_policys_time():
                if fault := await self._set_up(step):
                    if step is steps[0]:
                        raise setup_failure(fault)
                    self._note(step, "setup", fault)  # The policy's earlier work may be the cause.
                    return
            self._ungraded = step
            async with acting_as(self._box, step.user):
                await self._actor()(step)
            if step is steps[-1] or r.stopped not in (None, CONTEXT_OVERFLOW):
                return
            with not_the_policys_time(), r.scope.doing(Phase.SCORING):
                verdict = await self._grade(step, is_last=False)
            if self._no_verdict:
                return
            if any(name not in verdict or verdict[name] < least for name, least in step.min_rewards.items()):
                return

    async def finish(self) -> float:
        if self._ungraded:
            await self._grade(self._ungraded, is_last=True)
        if self._no_verdict:
            await self._raise_unless_policys_fault(*self._no_verdict)
            self._r.metrics["no_verdict"] = 1
        verdicts, steps = self._verdicts, self._plan.steps
        if steps[0].name:
            self._r.metrics["steps_graded"] = len(verdicts)
            self._r.info["steps"] = {step.name: verdict for step, verdict in zip(steps, verdicts, strict=False)}
        names = {name for verdict in verdicts for name in verdict}
        if self._options.unreached_steps == "zero" or not verdicts:  # Or stopping early could raise the reward.
            verdicts = verdicts + [{}] * (len(steps) - len(verdicts))
        counted = verdicts[-1:] if self._plan.only_final_counts else verdicts
        totals = {name: fmean(verdict.get(name, 0.0) for verdict in counted) for name in sorted(names)}
        reward = totals.pop("reward", 0.0)
        self._r.metrics.update(totals)
        return reward

    async def _start(self) -> None:
        plan, scope = self._plan, self._r.scope
        with scope.doing(Phase.SANDBOX):
            for spec in plan.specs[1:]:  # A verifier's image that fails to build must cost no sampled token.
                await scope.shared.sandboxes.prepare(spec)
        self._box = await self._open.enter_async_context(open_box(self._r, plan.box))
        first = plan.steps[0]  # A later step's user may be made by its setup.sh.
        await check_users(self._box, [first.user, None if first.verifier.box else first.verifier.user])

    async def _set_up(self, step: StepPlan) -> str | None:
        """Returns what went wrong."""
        box = self._box
        try:
            async with acting_as(box, step.user):
                if step is not self._plan.steps[0]:  # An agent that cannot start would be an error.
                    result = await box.run(["bash", "-c", "echo well"], timeout=CHORE_TIMEOUT)
                    if "well" not in result.stdout:
                        return f"bash does not start in the working folder: {output_of(result)}"
                if step.workdir:
                    await self._put_workdir(step)
                if "setup.sh" in step.workdir:
                    result = await box.run(["bash", f"{box.workdir}/setup.sh"], timeout=SCRIPT_TIMEOUT)
                    if result.exit_code:
                        return f"the step's setup.sh failed: {output_of(result)}"
                return await wait_until_healthy(box, step.healthcheck)
        except (OSError, UnknownUser) as error:
            return f"the step could not be set up: {error}"

    async def _put_workdir(self, step: StepPlan) -> None:
        try:
            await put(self._r, self._box, step.workdir, self._box.workdir, None)
        except PermissionError:
            await put(self._r, self._box, step.workdir, self._box.workdir, root_of(self._box))

    def _actor(self) -> Callable[[StepPlan], Awaitable[None]]:
        if self._task.actor == "policy":
            return self._run_agent if self._options.agent else self._chat
        return self._run_solution if self._task.actor == "solution" else _do_nothing

    def _prompt(self, step: StepPlan) -> str | list[Message]:
        return self._task.prompt if step is self._plan.steps[0] else step.instruction

    async def _chat(self, step: StepPlan) -> None:
        r, options = self._r, self._options
        tools = TerminalTools(Terminal(timeout=options.command_timeout, max_output=options.max_output), r.scope)
        tools.had_bash.add(self._box)  # `open_box` has checked.
        self._open.push_async_callback(tools.aclose)
        chat = r.chat(tools=[tools.bash, tools.edit])
        limit = r.scope.session.playtime.timeout(step.timeout)
        try:
            async with limit:
                await chat.send(self._prompt(step))
        except TimeoutError:
            if not limit.expired():
                raise
            if all(message["role"] != "assistant" for message in chat.messages):
                cause = f"the model gave no answer in the task's {step.timeout:g} s. Check the engine."
                raise Failure(cause, phase=Phase.MODEL, code="model_unavailable", retryable=True) from None
            r.trace.stop_condition, r.trace.truncated = "agent_timeout", True
        if limit.expired() or r.stopped == MAX_SECONDS:
            await tools.bash(":", self._box)  # The shell first kills a command that was cut off.

    async def _run_agent(self, step: StepPlan) -> None:
        preset = self._options.preset
        assert preset
        await self._r.run_agent(preset, sandbox=self._box, prompt=self._prompt(step), timeout=step.timeout, check=False)

    async def _run_solution(self, step: StepPlan) -> None:
        try:
            env = {"DEBIAN_FRONTEND": "noninteractive"} | fill_variables(self._plan.solution_env, self._options.secrets)
        except SetupError as error:
            raise Failure(f"the solution cannot run: {error}") from None
        await put(self._r, self._box, step.solution, SOLUTION, root_of(self._box))
        argv = ["bash", "-c", f"{SOLUTION}/solve.sh 2>&1"]
        result = await self._box.run(argv, env=env, timeout=step.timeout or SCRIPT_TIMEOUT)
        if result.exit_code:
            self._note(step, "solution", output_of(result))

    async def _grade(self, step: StepPlan, is_last: bool) -> Verdict:
        self._ungraded, notes = None, list[str]()
        verdict = {"reward": 0.0}
        try:
            named = await self._verify(step, is_last, notes)
            verdict = named | {"reward": _weigh(named, self._options.weights)}
        except NoVerdict as fault:
            self._no_verdict = step, fault
            notes.append(str(fault))
        finally:
            self._note(step, "verifier", "\n".join(notes))
        self._verdicts.append(verdict)
        return verdict

    async def _raise_unless_policys_fault(self, step: StepPlan, fault: NoVerdict) -> None:
        """Run the same tests on an empty attempt. If they fare better there, the policy's work broke them.

        That is scored, since an error would be a way around a 0.
        """
        is_obstructed = isinstance(fault, Obstructed)
        if self._task.actor != "policy" or (self._options.no_verdict == "error" and not is_obstructed):
            raise fault
        await self._open.aclose()  # Its place under `max_open` is then free.
        empty, steps = Trial(self._task, self._plan, self._options, self._r), self._plan.steps
        await empty._start()
        for each in steps[: steps.index(step) + 1]:
            await empty._set_up(each)  # It may fail for want of an earlier step's work.
        try:
            await empty._verify(step, True, [])
        except NoVerdict as again:
            if isinstance(again, Obstructed) or not is_obstructed:
                raise fault from None

    async def _verify(self, step: StepPlan, is_last: bool, notes: list[str]) -> Verdict:
        r, box, plan = self._r, self._box, step.verifier
        await verifier.run_hooks(box, plan, notes)
        if plan.box is None:
            return await verifier.verify_shared(r, box, plan, notes)
        async with scratch_folder(r) as folder:
            collected = await verifier.collect(box, plan.artifacts, folder, notes)
            if is_last:  # Its place under `max_open` is then free for the verifier's sandbox.
                await self._open.aclose()
            return await verifier.verify_separately(r, plan.box, plan, collected, notes)

    def _note(self, step: StepPlan, what: str, text: str) -> None:
        self._r.info[f"{step.name}/{what}" if step.name else what] = text


async def _do_nothing(step: StepPlan) -> None:
    pass


def _weigh(verdict: Verdict, weights: dict[str, float]) -> float:
    if not weights:
        return verdict["reward"] if "reward" in verdict else fmean(verdict.values())
    if not any(verdict.values()):  # Tests that give up early may write a bare 0.
        return 0.0
    with suppress(KeyError):
        return sum(weight * verdict[name] for name, weight in weights.items())
    cause = f"the option `weights` names {', '.join(weights)}, but the verdict has {', '.join(verdict)}"
    raise Failure(cause, phase=Phase.SCORING, code="bad_reward")
