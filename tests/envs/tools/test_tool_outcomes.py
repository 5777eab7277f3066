"""Images, `r.stop()`, Failure and secrets, in their rarer forms."""

import asyncio
import base64
import contextlib
import dataclasses
import io
import json
import sys

import numpy
import pytest
from matplotlib.figure import Figure
from mcp.server.mcpserver import Image as SDKImage
from PIL import Image

from rolloutd.clients import Model
from rolloutd.envs import Failure, MCPTools, Rollout, reward
from rolloutd.envs.testing import run_rollout, tool_call
from rolloutd.envs.tools.output import quick_output, read_output
from rolloutd.protocol import SetupError, redaction
from rolloutd.protocol.wording import describe
from tests.daemon import until
from tests.endpoint import ScriptedEndpoint
from tests.envs.harness import Base, load, serve
from tests.envs.tools import desk
from tests.envs.tools.desk import PNG, submit

ENCODED = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{ENCODED}"
KEY = "key-7f3a9c1e5b-0042"


def saved(kind):
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), kind)
    return file.getvalue()


@dataclasses.dataclass
class Page:
    title: str
    shot: bytes


@pytest.mark.parametrize(
    ("result", "text"),
    [
        *((saved(kind), "[image]") for kind in ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")),
        (bytearray(PNG), "[image]"),
        (io.BytesIO(PNG), "[image]"),
        (Image.new("CMYK", (1, 1)), "[image]"),
        (SDKImage(data=PNG, format="png"), "[image]"),
        (SDKImage(data=PNG, format="png").to_image_content(), "[image]"),
        ({"type": "input_image", "image_url": URL}, "[image]"),
        ({"type": "image", "image": Image.new("L", (1, 1))}, '{"type":"image","image":"[image]"}'),
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}, "[image]"),
        ([{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": URL}}], "see\n[image]"),
        (("see", Image.new("RGB", (1, 1))), "see\n[image]"),
        ({"pages": [Page("home", PNG)]}, '{"pages":[{"title":"home","shot":"[image]"}]}'),
    ],
    ids=lambda value: type(value).__name__,
)
def test_forms_of_an_image(result, text):
    output = quick_output(result) or read_output(result)
    (url,) = output.images
    head, _, data = url.partition(",")
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (output.text, image.size, head) == (text, (1, 1), f"data:{image.get_format_mimetype()};base64")


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (b"GIF89a is a format;", "GIF89a is a format;"),
        (URL, URL),
        ([{"type": "image", "name": "a.png"}], '[{"type":"image","name":"a.png"}]'),
        ([{"type": "text", "text": "a"}], "a"),
        (numpy.zeros((1, 1, 3), "uint8"), "[[[0,0,0]]]"),
        (["a", "b"], '["a","b"]'),
        ([], "[]"),
    ],
)
def test_what_is_no_image(result, text):
    output = quick_output(result) or read_output(result)
    assert (output.text, output.images) == (text, ())


def test_frames_and_figures_are_images():
    frame = numpy.zeros((32, 32, 3), "uint8")
    for result in (frame, {"screen": frame}, Figure(figsize=(1, 1))):
        assert (quick_output(result) or read_output(result)).images[0].startswith("data:image/png;base64,iVBOR")


def env_with(*tools, **attributes):
    return type("Tooled", (Base,), {"tools": tools, **attributes})


def test_an_image_that_cannot_be_sent_is_an_error():
    def draw():
        return {"type": "image_url", "image_url": {"url": "shots/1.png"}}

    trace = run_rollout(env_with(draw), replies=[tool_call("draw")], allow_errors=True)
    assert (trace.reward, trace.error.code) == (None, "tool_image")


def test_images_follow_all_results_of_a_turn():
    turn = {"tool_calls": [tool_call(name)["tool_calls"][0] for name in ("draw", "refuse", "draw")]}
    trace = run_rollout(env_with(desk.Tools().draw, desk.Tools().refuse), replies=[turn, "done"])
    assert [message["role"] for message in trace.messages[2:]] == ["tool", "tool", "tool", "user", "assistant"]
    assert len(trace.messages[-2]["content"]) == 2


def test_a_late_tool_is_counted_and_bad_arguments_are_not():
    async def wait(seconds: int):
        await asyncio.Event().wait()

    replies = [tool_call("wait", seconds=1), tool_call("wait"), "done"]
    assert run_rollout(env_with(wait, tool_timeout=0.01), replies=replies).metrics == {"tool_errors": 1}


def test_after_stop_a_loop_ends_and_a_judge_still_answers():
    class Endless(Base):
        async def rollout(self, task, r):
            chat = r.chat(tools=[submit])
            while True:
                r.info.setdefault("seen", []).append((await chat.send("go"), r.stopped))

        @reward
        async def judged(self, r) -> float:
            return float(await r.chat(trained=False, tools=[desk.Tools().draw]).send("mark"))

    trace = run_rollout(Endless, replies=["first", tool_call("submit") | {"content": "last"}, tool_call("draw"), "0.5"])
    assert trace.info["seen"] == [["first", None], ["last", "stop"], ["", "stop"]]
    assert (trace.reward, trace.truncated, trace.stop_condition) == (0.5, False, "completed")


def test_stop_ends_a_judges_own_chat():
    def mark(score: float, r: Rollout):
        r.info["score"] = score
        r.stop()

    class Judged(Base):
        @reward
        async def judged(self, r) -> float:
            await r.chat(trained=False, tools=[mark]).send("mark it")
            return r.info["score"]

    assert run_rollout(Judged, replies=["answer", tool_call("mark", score=0.25)]).reward == 0.25


@pytest.mark.parametrize("phase", ["rollout", "tool", "scoring"])
def test_failure_has_the_phase_in_which_it_was_raised(phase):
    def fail_in(place: str):
        if place == phase:
            raise Failure("it is down")

    class Failing(Base):
        async def rollout(self, task, r):
            fail_in("rollout")
            with contextlib.suppress(Failure):
                await r.chat(tools=[fail_in]).send("go")

        @reward
        def scored(self) -> float:
            return fail_in("scoring")

    trace = run_rollout(Failing, replies=[tool_call("fail_in", place="tool"), "done"], allow_errors=True)
    assert (trace.reward, trace.error.phase, trace.error.cause) == (None, phase, "it is down")


async def test_a_simulated_user_can_be_a_model_of_its_own():
    class Talk(Base):
        async def rollout(self, task, r):
            await r.chat().send(await r.chat(trained=False, model=Model("user", user.url, "its-key")).send("ask"))

    with ScriptedEndpoint(lambda _: "a question") as user:
        async with serve(Talk) as served:
            trace = await served.one(sampling={"temperature": 2})
    assert (trace.completion, [turn.trained for turn in trace.turns]) == ("a question", [False, True])
    assert user.requests == [{"model": "user", "messages": [{"role": "user", "content": "ask"}]}]
    assert user.headers[0]["authorization"] == "Bearer its-key"


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setattr(redaction, "_declared", {})
    monkeypatch.setattr(redaction, "_declared_forms", [])
    monkeypatch.setenv("DESK_KEY", f"{KEY}\n")


def test_a_secret_is_concealed_however_it_is_wrapped(secret):
    load(env_with(required_secrets=["DESK_KEY"]))
    assert redaction.conceal({KEY: (Page(KEY, b""), {KEY})}) == {
        "[redacted]": ({"title": "[redacted]", "shot": b""}, ["[redacted]"])
    }
    for user in ("a", "ab", "abc"):
        assert "[redacted]" in redaction.conceal(base64.b64encode(f"{user}:{KEY}".encode()).decode())
    assert "7f3a" not in describe(ValueError("x" * 975 + KEY + "x" * 5000))  # The cut would fall inside it.
    assert redaction.conceal(clean := [{"text": "\ud800"}]) is clean


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["DESK_KEYS", "BLANK"], "secret DESK_KEYS and the secret BLANK.*Did you mean DESK_KEY"),
        ("DESK_KEY", "must be a list"),
        ([KEY], "must be a list of variables' names"),
    ],
)
def test_secrets_are_checked_before_the_environment_is_made(secret, monkeypatch, names, words):
    monkeypatch.setenv("BLANK", " ")
    with pytest.raises(SetupError, match=words) as raised:
        load(env_with(required_secrets=names, __init__=lambda _: 1 / 0))
    assert KEY not in str(raised.value)


@pytest.mark.rig
def test_an_mcp_programs_stderr_is_redacted(secret, capfd):
    server = MCPTools([sys.executable, desk.__file__], env={"DESK_KEY": KEY})
    trace = run_rollout(env_with(server, required_secrets=["DESK_KEY"]), replies=[tool_call("buggy"), "done"])
    seen = []
    until(lambda: seen.append(capfd.readouterr().err) or "ConnectionError" in "".join(seen))
    assert "starting with [redacted]" in "".join(seen) and KEY not in json.dumps(seen)
    assert trace.metrics == {"tool_errors": 1}
