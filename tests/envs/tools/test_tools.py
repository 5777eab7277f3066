from __future__ import annotations

import asyncio
import functools
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from rolloutd.envs import Rollout, Tool, ToolError
from rolloutd.envs.testing import run_rollout, tool_call
from rolloutd.envs.tools.functions import signature_of
from rolloutd.protocol import SetupError
from tests.envs.harness import Base, load


class Point(BaseModel):
    x: int


def answers(tools, *calls, **attributes):
    """What the model is told when it makes these calls in one turn."""
    turn = {"tool_calls": [call["tool_calls"][0] for call in calls]}
    trace = run_rollout(type("Tooled", (Base,), {"tools": tools, **attributes}), replies=[turn, "done"])
    results = trace.messages[2:-1]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in turn["tool_calls"]]
    return [result["content"] for result in results]


def raw_call(name, arguments):
    call = tool_call(name)
    call["tool_calls"][0]["function"]["arguments"] = arguments
    return call


def search(
    schema: Annotated[str, "What to find."],
    r: Rollout,
    _mode: Literal["a", "b"] = "a",
    limit: int = Field(5, ge=1),
    near: Point | None = None,
):
    """Search."""
    return [schema, r.task.prompt, _mode, limit, near]


def test_the_schema_comes_from_the_hints():
    signature = signature_of(search)
    assert (signature.name, signature.description) == ("search", "Search.")
    assert signature.parameters["required"] == ["schema"]
    assert signature.parameters["properties"] == {
        "schema": {"type": "string", "description": "What to find."},
        "_mode": {"type": "string", "enum": ["a", "b"], "default": "a"},
        "limit": {"type": "integer", "minimum": 1, "default": 5},
        "near": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}], "default": None},
    }
    assert answers([search], tool_call("search", schema=7, near={"x": "1"})) == ['["7","hello","a",5,{"x":1}]']


def divide(a: int, b: int):
    if a == b:
        raise ToolError("too easy")
    return a // b


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (tool_call("divide", a=2**100, b=2), str(2**99)),
        (tool_call("divide", a=1, b=0), "Error: ZeroDivisionError"),
        (tool_call("divide", a=1, b=1), "Error: too easy"),
        (tool_call("divide", a=1), "Error: bad arguments for divide: b: Field required"),
        (tool_call("divide", a="x", b=1), "Error: bad arguments for divide: a: Input should be a valid integer"),
        (tool_call("divide", a="\ud800", b=1), "Error: bad arguments for divide"),
        (tool_call("divide", a=4, b=1, c=1), "Error: bad arguments for divide: c: Extra"),
        (tool_call("other"), "Error: there is no tool named 'other'. The tools are: divide."),
        (raw_call("divide", '{"a": 1,'), "Error: the arguments are not valid JSON"),
        (raw_call("divide", "[1, 2]"), "Error: the arguments must be a JSON object"),
        (raw_call("divide", ""), "Error: bad arguments for divide: a: Field required"),
    ],
)
def test_the_models_mistakes_go_back_to_it(call, told):
    assert answers([divide], call)[0].startswith(told)


def test_surrogates_and_nuls_pass_through_a_tool():
    def echo(text: str):
        return text

    assert answers([echo], tool_call("echo", text="a\ud800\0b")) == ["a\ud800\0b"]


def test_parallel_calls_run_together_and_answer_in_order():
    everyone = threading.Barrier(20)

    def meet(number: int):
        everyone.wait(30)
        return number

    assert answers([meet], *(tool_call("meet", number=n) for n in range(20))) == [str(n) for n in range(20)]


def test_an_exit_in_one_of_several_plain_calls_fails_the_rollout():
    def leave():
        raise SystemExit(0)

    with pytest.raises(AssertionError, match="tool leave raised SystemExit"):
        answers([leave, divide], tool_call("leave"), tool_call("divide", a=4, b=2))


def test_a_late_tool_is_a_tool_error():
    async def wait():
        await asyncio.Event().wait()

    assert answers([wait], tool_call("wait"), tool_timeout=0.01) == ["Error: wait did not finish in 0.01 s."]


def test_closures_share_a_schema_but_not_their_state():
    def make(secret):
        def tell():
            return secret

        return tell

    assert signature_of(make(1)) is signature_of(make(2))
    assert [answers([make(n)], tool_call("tell")) for n in (1, 2)] == [["1"], ["2"]]


def test_partials_methods_and_written_schemas():
    class Counter:
        async def bump(self, by: int):
            return by + 1

    async def shout(arguments):
        return arguments["text"].upper()

    tools = [functools.partial(divide, b=2), Counter().bump, Tool("shout", "", {"type": "object"}, shout)]
    calls = [tool_call("divide", a=8), tool_call("bump", by=1), tool_call("shout", text="a")]
    assert answers(tools, *calls) == ["4", "2", "A"]
    assert answers(tools, tool_call("divide", a=8, b=4))[0].startswith("Error: bad arguments")


def takes_a_thread(thread: threading.Thread):
    pass


@pytest.mark.parametrize(
    ("tool", "words"), [(lambda: 1, "cannot name a tool"), ("divide", "a function or a Tool"), (takes_a_thread, "JSON")]
)
def test_unusable_tools_are_refused_at_load(tool, words):
    with pytest.raises(SetupError, match=words):
        load(type("Tooled", (Base,), {"tools": [tool]}))


def test_a_missing_await_in_a_tool_is_not_held_against_the_model():
    async def returns():
        return asyncio.sleep(0, "result")

    async def reads():
        return asyncio.sleep(0, "result").stdout

    assert answers([returns], tool_call("returns")) == ["result"]
    with pytest.raises(AssertionError, match="Is an `await` missing"):
        answers([reads], tool_call("reads"))
