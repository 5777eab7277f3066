"""The real agents as presets, through a real daemon, in bubblewrap with no network."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient, Model
from rolloutd.protocol.messages import Budgets
from tests.daemon import Daemon, eventually
from tests.endpoint import ScriptedEndpoint
from tests.inference.test_tokens import assert_exact
from tests.rigs.coding_agents import (
    CLAUDE,
    CODEX,
    MINI,
    OPENCODE,
    QwenEngine,
    Say,
    done,
    edit_task,
    installed,
    qwen_like_tokenizer,
    shell,
    use,
)
from tests.runtimes.local import need_bubblewrap

pytestmark = [pytest.mark.rig, pytest.mark.timeout(600)]


def agents(*names, in_ci=(CLAUDE, CODEX)):
    """OpenCode and mini-swe-agent take several seconds of CPU to start, so their cases are run by hand."""
    cases = [pytest.param(name, marks=[pytest.mark.slow] * (name not in in_ci)) for name in names]
    return pytest.mark.parametrize("agent", cases)


ALL = CLAUDE, CODEX, OPENCODE, MINI
every_agent = agents(*ALL)
all_but_mini = agents(CLAUDE, CODEX, OPENCODE)

ASK = """python3 -c 'import json, os, sys, urllib.request as u; print(u.urlopen(u.Request(
os.environ["OPENAI_BASE_URL"] + "/chat/completions", sys.argv[1].encode(),
{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]})).read())' """

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return qwen_like_tokenizer(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(scope="module")
def daemon():
    need_bubblewrap()
    with Daemon(Path(__file__).with_name("editing.py"), "--runtime", "bubblewrap", "--workers", "1:1") as daemon:
        yield daemon


def task(agent, args=(), **fields):
    return {"prompt": "Fix a.py", "agent": {"name": agent, "folder": str(installed(agent)), "args": args}, **fields}


async def attempt(daemon, task, model, **options):
    async with AsyncClient(daemon.address) as client:
        return await client.run_rollout(task, model=model, **options)


def outcome(trace):
    return trace.error, trace.reward, len(trace.sequences())


@every_agent
@pytest.mark.parametrize("renderer", ["qwen3", "qwen3.5"])
async def test_an_edit_task_is_one_row(daemon, tokenizer, agent, renderer):
    with QwenEngine(tokenizer, renderer, edit_task(agent)) as engine:
        trace = await attempt(daemon, task(agent), engine.model)
    assert (*outcome(trace), trace.branches, len(trace.turns), trace.truncated) == (None, 1.0, 1, [], 5, False)
    assert_exact(trace, engine.sampled)
    assert "DeferredToolPlaceholder" not in engine.prompts[-1]
    assert [message["role"] for message in trace.messages].count("system") == 1


@pytest.mark.parametrize("model", ["haiku", pytest.param("claude-opus-4-6", marks=pytest.mark.slow)])
async def test_claude_codes_token_counter_and_a_loaded_tool_stay_in_the_row(daemon, tokenizer, model):
    steps = [use("ToolSearch", query="select:NotebookEdit"), *edit_task(CLAUDE)]
    with QwenEngine(tokenizer, "qwen3.5", steps) as engine:
        trace = await attempt(daemon, task(CLAUDE, ["--model", model]), engine.model)
    assert outcome(trace) == (None, 1.0, 1)
    assert ["notebook_path" in prompt for prompt in engine.prompts[:2]] == [False, True]
    assert "tokens left" in trace.messages[-2]["content"]


@every_agent
async def test_replies_cut_by_length_are_scored_as_truncated(daemon, tokenizer, agent):
    with QwenEngine(tokenizer, "qwen3", lambda _: Say("word " * 99)) as engine:
        trace = await attempt(daemon, task(agent), engine.model, sampling={"max_tokens": 40})
    assert (trace.error, trace.reward, trace.truncated) == (None, 0.0, True)
    assert trace.info["exit_code"] == (agent in (CLAUDE, CODEX))


@pytest.mark.slow
@every_agent
@pytest.mark.parametrize("mistake", [Say(), use("no_such_tool", a=1), "wrong arguments"], ids=["empty", "tool", "args"])
async def test_a_policys_mistake_is_scored(daemon, tokenizer, agent, mistake):
    mistake = mistake if isinstance(mistake, Say) else use(shell(agent, "").calls[0][0], wrong=1)
    with QwenEngine(tokenizer, "qwen3", lambda _: mistake) as engine:
        trace = await attempt(daemon, task(agent), engine.model, budgets=Budgets(max_turns=4))
    assert (trace.error, trace.reward) == (None, 0.0)
    assert_exact(trace, engine.sampled)


@every_agent
async def test_a_commands_calls_are_not_trained_and_its_bad_ones_are_scored(daemon, tokenizer, agent):
    command = "grep -c : /proc/net/dev | sed s/^/interfaces=/; "
    command += f"""{ASK} '{{"messages": [{{"role": "user", "content": "hi"}}]}}'; {ASK} 'no JSON'"""
    with QwenEngine(tokenizer, "qwen3", [shell(agent, command), done(agent)]) as engine:
        trace = await attempt(daemon, task(agent), engine.model)
    assert outcome(trace) == (None, 0.0, 1)
    assert [(turn.trained, turn.conversation) for turn in trace.turns] == [(True, 0), (False, 1), (True, 0)]
    assert "interfaces=1" in engine.prompts[-1] and "400" in engine.prompts[-1].rpartition("interfaces=1")[2]
    assert trace.conversations()[1][-1]["content"] == "aside"


@agents(CLAUDE, CODEX, in_ci=[CLAUDE])  # OpenCode leaves images out by itself.
async def test_an_image_that_the_policy_opens_is_no_way_out_of_its_score(daemon, tokenizer, agent):
    path = "/workspace/a.png"
    look = {
        CLAUDE: use("Read", file_path=path),
        CODEX: use("exec", input=f"image((await tools.view_image({{path: '{path}'}})).image_url)"),
    }
    steps = [shell(agent, f"echo {PNG} | base64 -d >{path}"), look[agent], shell(agent, "ls"), done(agent)]
    with QwenEngine(tokenizer, "qwen3", steps) as engine:
        trace = await attempt(daemon, task(agent), engine.model)
    assert (*outcome(trace), trace.metrics["agent_omitted_media"]) == (None, 0.0, 1, 1)
    assert_exact(trace, engine.sampled)
    assert engine.prompts[-1].count("the model reads only text") == 1


@agents(*ALL, in_ci=[CLAUDE])
async def test_a_full_window_is_scored_unless_no_prompt_fits(daemon, tokenizer, agent):
    with QwenEngine(tokenizer, "qwen3", lambda prompt: filler(agent, prompt), window=500) as engine:
        never = await attempt(daemon, task(agent), engine.model)
    assert (never.reward, never.error.code) == (None, "prompt_too_long")
    with QwenEngine(tokenizer, "qwen3", lambda prompt: filler(agent, prompt), window=90_000) as engine:
        trace = await attempt(daemon, task(agent), engine.model)
    assert (*outcome(trace), trace.stop_condition) == (None, 0.0, 1, "context_overflow")


def filler(agent, prompt):
    return shell(agent, f"printf 'z%.0s' $(seq 8000); echo {len(prompt)}")


def with_a_sub_agent(agent):
    delegate = {
        CLAUDE: [use("Agent", description="fix", prompt="Delegated.", run_in_background=False)],
        CODEX: [
            use("collaboration__spawn_agent", task_name="fix", message="Delegated.", fork_turns="none"),
            use("collaboration__wait_agent"),
        ],
        OPENCODE: [use("task", description="fix", prompt="Delegated.", subagent_type="general")],
    }
    main, sub = iter([*delegate[agent], Say("All done.")]), iter(edit_task(agent))
    return lambda prompt: next(main if "Fix a.py" in prompt else sub)


@all_but_mini
async def test_a_sub_agent_has_a_row_of_its_own(daemon, tokenizer, agent):
    with QwenEngine(tokenizer, "qwen3.5", with_a_sub_agent(agent)) as engine:
        trace = await attempt(daemon, task(agent), engine.model)
    assert (*outcome(trace), trace.completion) == (None, 1.0, 2, "All done.")
    assert all(turn.trained for turn in trace.turns) and len(trace.turns) == len(engine.sampled)


@pytest.mark.slow
@all_but_mini
async def test_a_sub_agent_that_takes_the_last_turn_is_not_the_main_conversation(daemon, tokenizer, agent):
    with QwenEngine(tokenizer, "qwen3", with_a_sub_agent(agent)) as engine:
        trace = await attempt(daemon, task(agent), engine.model, budgets=Budgets(max_turns=4))
    assert (trace.error, trace.stop_condition, trace.turns[-1].conversation) == (None, "max_turns_reached", 1)
    assert "Fix a.py" in str(trace.messages)


@all_but_mini
async def test_compaction_is_trained_and_the_task_goes_on_in_a_new_row(daemon, tokenizer, agent):
    settings = {
        CLAUDE: {"env": {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "100000"}},
        CODEX: {"args": ["-c", "model_context_window=90000"]},
        OPENCODE: {"env": {"OPENCODE_CONFIG_CONTENT": OPENCODE_WINDOW}},
    }
    steps, summaries = iter(edit_task(agent)), []

    def policy(prompt):
        if summaries:
            return next(steps)
        if "summary" in prompt.rpartition("<|im_start|>user")[2].lower() and "zzz" in prompt:
            summaries.append(prompt)
            return Say("<summary>Nothing is edited yet.</summary>")
        return filler(agent, prompt)

    with QwenEngine(tokenizer, "qwen3.5", policy) as engine:
        trace = await attempt(daemon, task(agent, **settings[agent]), engine.model, budgets=Budgets(max_turns=30))
    assert (trace.error, trace.reward, trace.stop_condition) == (None, 1.0, "completed")
    assert_exact(trace, engine.sampled)
    assert len(trace.sequences()) == 3  # Before the summary, the summary, and after it.
    assert "Nothing is edited yet." in engine.prompts[-1]


OPENCODE_WINDOW = '{"provider": {"rolloutd": {"models": {"policy": {"limit": {"context": 70000, "output": 8000}}}}}}'


@all_but_mini
async def test_a_tool_over_mcp_can_stop_the_agent(daemon, tokenizer, agent):
    submit = {
        CLAUDE: use("mcp__env__submit"),
        CODEX: use("exec", input="await tools.mcp__env__submit({})"),
        OPENCODE: use("env_submit"),
    }
    with QwenEngine(tokenizer, "qwen3", [*edit_task(agent)[:-1], submit[agent]]) as engine:
        trace = await attempt(daemon, task(agent, submits=True), engine.model)
    assert (*outcome(trace), len(trace.turns)) == (None, 1.0, 1, 5)


@pytest.mark.slow
async def test_codex_waits_out_a_pause_that_is_longer_than_its_patience(daemon):
    impatient = task(CODEX, ["-c", "model_providers.rolloutd.stream_idle_timeout_ms=4500"])
    resumed = asyncio.Event()
    loop = asyncio.get_running_loop()

    async def reply(body):
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(resumed.wait(), loop))
        return "Done."

    with ScriptedEndpoint(reply) as endpoint:
        async with AsyncClient(daemon.address) as client:
            await client.resume(policy_version=1)
            running = asyncio.ensure_future(client.run_rollout(impatient, model=Model("policy", endpoint.url)))
            await eventually(lambda: endpoint.open)
            await client.pause()
            await asyncio.sleep(9)  # The silence is what is tested.
            await client.resume(policy_version=2)
            resumed.set()
            trace = await running
    assert (trace.error, trace.completion, len(endpoint.requests), endpoint.disconnects) == (None, "Done.", 1, 0)


async def test_claude_code_is_replayed_after_its_worker_dies(daemon, tokenizer):
    steps, (worker,) = edit_task(CLAUDE), daemon.workers()
    steps[0] = Say(calls=steps[0].calls[:1])  # The results of parallel calls can come in either order.
    asked = []

    def policy(prompt):
        asked.append(step := prompt.count("Let me see."))
        if asked == [0, 1, 2, 3]:
            os.kill(worker["pid"], signal.SIGKILL)
        return steps[step]

    with QwenEngine(tokenizer, "qwen3", policy) as engine:
        trace = await attempt(daemon, task(CLAUDE), engine.model)
    assert (*outcome(trace), trace.attempts, asked) == (None, 1.0, 1, 2, [0, 1, 2, 3, 3, 4])


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_turn_of_eleven_minutes_is_sampled_once(daemon):
    async def reply(body):
        await asyncio.sleep(650)  # Longer than each agent's own time limits.
        return "Done."

    with ScriptedEndpoint(reply) as endpoint:
        options = {"budgets": Budgets(max_turns=1), "timeout": 800}
        model = Model("policy", endpoint.url)
        traces = await asyncio.gather(*(attempt(daemon, task(agent), model, **options) for agent in ALL))
    assert [(trace.error, trace.completion) for trace in traces] == [(None, "Done.")] * 4
    assert (len(endpoint.requests), endpoint.disconnects) == (4, 0)


@pytest.mark.slow
async def test_32_agents_at_once(daemon, tokenizer):
    names = [CLAUDE] * 14 + [CODEX] * 14 + [OPENCODE, MINI] * 2
    all_asking, waiting = asyncio.Event(), []

    class Gathering(QwenEngine):
        async def handle(self, request, body):
            if body:
                waiting.append(body)
                if len(waiting) == len(names):
                    all_asking.set()
                await all_asking.wait()
            return await super().handle(request, body)

    def policy(prompt):
        agent = prompt.partition("Fix a.py, ")[2].partition("!")[0]
        return edit_task(agent)[prompt.count("Let me see.")]

    tasks = [task(agent) | {"prompt": f"Fix a.py, {agent}!"} for agent in names]
    with Gathering(tokenizer, "qwen3.5", policy) as engine:
        traces = await asyncio.gather(*(attempt(daemon, each, engine.model) for each in tasks))
    assert [outcome(trace) for trace in traces] == [(None, 1.0, 1)] * 32
    assert len(engine.sampled) == 32 * 5
