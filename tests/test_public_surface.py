"""Programs are written against these names, so none may go. To record new ones: python -m tests.test_public_surface"""

import argparse
import ast
import importlib
import importlib.util
import inspect
import typing
from pathlib import Path

import msgspec
import pydantic

from rolloutd.cli.main import COMMANDS, build_parser
from rolloutd.clients.asynchronous import BatchOptions, RunOptions
from rolloutd.protocol import arrays, errors, frames, messages, status, tokens, trace
from rolloutd.server.config import Config, EnvConfig
from tests.daemon import Daemon
from tests.server.stage import dealer, receive, request

RECORD = Path(__file__).with_name("public_surface.txt")
MODULES = (
    "clients",
    "clients.trl",
    "envs",
    "envs.testing",
    "protocol",
    "runtimes",
    "runtimes.conformance",
)
# A runtime may override these, beside the abstract methods that it must.
OPTIONAL_HOOKS = {"Sandbox": ("_run", "_checkpoint", "_tunnel"), "Process": ()}


def _callable(name, function):
    """Positional parameters are recorded with their places."""
    yield name
    for place, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if key not in ("self", "cls") and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name}({key}{'' if parameter.kind is parameter.KEYWORD_ONLY else f' at {place}'})"


def _python():
    for module_name in MODULES:
        module = importlib.import_module(f"rolloutd.{module_name}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module_name}.{name}"
            yield from _callable(path, value) if inspect.isfunction(value) else [path]
            if (
                not inspect.isclass(value)
                or name == "RuntimeConformance"
                or not value.__module__.startswith(module.__name__)
            ):
                continue
            for key, member in (vars(value).get("__annotations__", {}) | dict(vars(value))).items():
                if key == "__init__" and inspect.isfunction(member):
                    yield from _callable(path, member)
                elif not key.startswith(("_", "model_", "scope")):
                    yield from _callable(f"{path}.{key}", member) if inspect.isfunction(member) else [f"{path}.{key}"]
    yield from (f"clients run option {name}" for name in RunOptions.__annotations__)
    yield from (f"clients batches option {name}" for name in BatchOptions.__annotations__)


def _hooks():
    """What a runtime implements is public, though the names start with an underscore."""
    for name, optional in OPTIONAL_HOOKS.items():
        kind = getattr(importlib.import_module("rolloutd.runtimes"), name)
        # A new abstract method would break every runtime written before it.
        yield f"runtimes.{name} must implement {', '.join(sorted(kind.__abstractmethods__))}"
        for key in (*kind.__abstractmethods__, *optional):
            yield from _callable(f"runtimes.{name}.{key}", getattr(kind, key))


def _definition(module, name):
    """A class's or function's source, through any re-exports, without importing its module."""
    spec = importlib.util.find_spec(module)
    for node in ast.walk(ast.parse(Path(spec.origin).read_text())):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return _definition(importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent), name)
    raise LookupError(f"{module} does not define {name}")


def _adapters():
    """Their modules cannot be imported without their trainers."""
    yield from _adapter("clients.verl", "RolloutdAgentLoop")
    yield from _adapter("clients.trl_async", "RolloutdAsyncGRPOTrainer")
    for name in ("generate", "has_signal", "post_process_rewards"):
        yield f"clients.slime.{_definition('rolloutd.clients.slime', name).name}"


def _adapter(module, kind):
    path = f"{module}.{kind}"
    for node in _definition(f"rolloutd.{module}", kind).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (
            node.name == "__init__" or node.name[0] != "_"
        ):
            name = path if node.name == "__init__" else f"{path}.{node.name}"
            yield name
            yield from (f"{name}({each.arg} at {place})" for place, each in enumerate(node.args.args) if place)
            yield from (f"{name}({each.arg})" for each in node.args.kwonlyargs)


def _flags():
    for command in COMMANDS:
        [commands] = [each for each in build_parser(command)._actions if isinstance(each, argparse._SubParsersAction)]
        yield f"rolloutd {command}"
        for action in commands.choices[command]._actions:
            yield from (f"rolloutd {command} {flag}" for flag in action.option_strings if action.dest != "help")


def _settings(model=Config, table=""):
    for name, field in model.model_fields.items():
        yield f"setting {table}{name}"
        inner = EnvConfig if name == "envs" else field.annotation
        if inspect.isclass(inner) and issubclass(inner, pydantic.BaseModel):
            yield from _settings(inner, f"{name}.")


def _wire():
    with Daemon("arithmetic") as daemon, dealer(daemon.address) as socket:
        socket.send_multipart(request("r", "no such method"))
        methods = receive(socket)[2]["message"].partition("this daemon has ")[2].split(", ")
    yield f"wire signature {frames.SIGNATURE.decode()}"
    yield from (f"wire method {name}" for name in methods)
    yield from (f"wire reply {kind}" for kind in typing.get_args(frames.Kind))
    yield from (f"wire refusal {code}" for code in errors.REFUSALS)
    for module in (arrays, frames, messages, status, tokens, trace):
        for name, value in vars(module).items():
            if inspect.isclass(value) and issubclass(value, msgspec.Struct) and not name.startswith("_"):
                yield from (f"wire {name}.{field}" for field in getattr(value, "__struct_fields__", ()))


def surface():
    return {*_python(), *_hooks(), *_adapters(), *_flags(), *_settings(), *_wire()}


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    recorded, present = set(RECORD.read_text().splitlines()), surface()
    assert sorted(recorded - present) == []
    assert sorted(present - recorded) == []


if __name__ == "__main__":
    known = set(RECORD.read_text().splitlines()) if RECORD.exists() else set()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(known | surface())))
