"""What a preset does around its agent. A script stands in for the program; test_real_agents.py runs the real ones."""

import json

import pytest

from rolloutd.envs import AgentPreset
from rolloutd.runtimes.settings import RuntimeSettings
from tests.envs.agent.test_agent import run, serve
from tests.runtimes.local import need_bubblewrap


def install(folder, path="bin/codex"):
    program = folder / path
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text("#!/usr/bin/env python3\nimport json, sys\nprint(json.dumps([sys.stdin.read(), *sys.argv]))")
    program.chmod(0o755)
    folder.chmod(0o755)
    return program


@pytest.mark.parametrize(
    "path",
    [
        "codex",
        "node_modules/@openai/codex-linux-arm64/vendor/aarch64/bin/codex",
        "lib/node_modules/@openai/codex/node_modules/@openai/codex-linux-x64/vendor/x86_64/bin/codex",
    ],
)
async def test_the_folder_is_mounted_and_odd_words_stay_text(tmp_path, path):
    need_bubblewrap()
    folder, word = tmp_path / "it's $(here) *", "'$(x)' \"y\""
    program = install(folder, path)
    preset = AgentPreset("codex", folder, [word])
    async with serve(lambda r: r.run_agent(preset), runtime=RuntimeSettings(runtime="bubblewrap")) as served:
        trace = await served.one({"prompt": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]})
    prompt, first, *_, last = json.loads(trace.info["result"].stdout)
    assert (prompt, first, last) == ("a\n\nb", str(program), word)


async def test_a_folder_without_the_agent_is_an_error_that_says_how_to_install_it(tmp_path):
    trace = await run(AgentPreset("claude-code", tmp_path), check=False)
    assert (trace.reward, trace.error.code) == (None, "agent_start")
    assert f"npm install --prefix {tmp_path} @anthropic-ai/claude-code" in trace.error.cause


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (("claude", "/a"), "Choose one of: claude-code, codex, opencode, mini-swe-agent"),
        (("codex", ""), "give the folder"),
        (("codex", "/a", "-m x"), "a list of words"),
    ],
)
def test_a_bad_preset_is_refused(fields, said):
    with pytest.raises(ValueError, match=said):
        AgentPreset(*fields)


async def test_what_an_agent_cannot_take_is_refused(tmp_path):
    def tool() -> str:
        """A tool."""

    preset = AgentPreset("mini-swe-agent", tmp_path)
    assert "has no MCP client" in (await run(preset, tools=[tool])).error.cause
    assert "takes its task as text" in (await run(preset, prompt=[{"role": "assistant", "content": "a"}])).error.cause
