"""Gathers the settings from flags, then ROLLOUTD_* variables, then TOML."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import structlog
from pydantic import BaseModel, ValidationError

from ..protocol.errors import SetupError
from ..protocol.text import BadToml, parse_toml
from ..protocol.wording import suggest
from .config import Config, EnvConfig

log = structlog.get_logger()

PREFIX = "ROLLOUTD_"
_CLIENT_VARIABLES = ("config", "connect", "key")
_SHORT_NAMES = {"runtime": "sandbox", "allowed_urls": "model"}  # Also known without their table.
_PER_REQUEST = {  # What people expect under [model], and where it goes.
    "base_url": "--base-url URL, or a client Model(name, base_url)",
    "url": "--base-url URL, or a client Model(name, base_url)",
    "name": "--model NAME, or a client Model(name, base_url)",
    "api_key": "--api-key-var NAME, or a client Model(..., api_key=)",
    "api_key_var": "--api-key-var NAME, or a client Model(..., api_key=)",
    "headers": "--header, or a client Model(..., headers=)",
    "tokenizer": "--tokenizer NAME, or a client Model(..., tokenizer=)",
    "renderer": "--renderer NAME, or a client Model(..., renderer=)",
    "temperature": "--temperature T, or a client sampling=",
    "max_tokens": "--max-tokens N, or a client sampling=",
    "sampling": "--sampling JSON, or a client sampling=",
}
_FOR_EVERY_ENV = EnvConfig.model_fields.keys() - {"bind"}
_TABLES: dict[str, Any] = {name: Config.model_fields[name].annotation for name in ("model", "sandbox", "ray")}
_TOP_LEVEL = {*Config.model_fields, *_FOR_EVERY_ENV, *_SHORT_NAMES}

Settings = dict[str, Any]


def load_config(
    envs: Iterable[str] = (),
    flags: Settings | None = None,
    file: str | None = None,
    base: Settings | None = None,
    variables: Mapping[str, str] = os.environ,
) -> Config:
    """`envs` are as on the command line. `base` stands in for the file."""
    file = file or variables.get(f"{PREFIX}CONFIG")
    mistakes: list[str] = []  # All are reported together.
    stored = _normal(copy.deepcopy(base)) if base is not None else read_file(Path(file), mistakes) if file else {}
    file_is_whole = not mistakes
    given = _merge(_normal(_from_variables(variables)), _normal(dict(flags or {})))
    given = _anchored(given, Path.cwd())
    settings = _merge(stored, given)
    mistakes += [_unknown(name, _TOP_LEVEL, "") for name in settings if name not in _TOP_LEVEL]
    settings = {name: value for name, value in settings.items() if name in _TOP_LEVEL}

    try:
        tables = _choose_envs(list(envs), settings.pop("envs", {}), settings.pop("env", None))
    except SetupError as error:
        if file_is_whole:  # Otherwise the environment may stand on a line that could not be read.
            mistakes.append(str(error))
        tables = {"any": {"env": "any"}}  # So that the settings for every environment are still checked.
    defaults = {name: stored[name] for name in _FOR_EVERY_ENV - {"env"} if name in stored}
    overrides = {name: given[name] for name in _FOR_EVERY_ENV - {"env"} if name in given}
    settings = {name: value for name, value in settings.items() if name not in _FOR_EVERY_ENV}
    settings["envs"] = {name: _merge(_merge(defaults, table), overrides) for name, table in tables.items()}
    try:
        config = Config.model_validate(settings)
        if not mistakes:
            return config
    except ValidationError as error:
        mistakes += [_explain(each, tables) for each in error.errors()]
    raise SetupError("\n".join(dict.fromkeys(mistakes)))


def read_file(path: Path, mistakes: list[str]) -> Settings:
    """The settings that can be read. Lines that are not valid TOML are added to `mistakes`."""
    try:
        settings = parse_toml(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read the config file {path}: {error.strerror}") from None
    except BadToml as error:
        mistakes += [f"{path} is not valid TOML: {mistake}" for mistake in str(error).splitlines()]
        settings = error.readable
    except ValueError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    return _anchored(_normal(settings), path.absolute().parent)


def env_name(spec: str) -> str:
    """The name that clients use for an environment that was given none."""
    spec = spec.removeprefix("verifiers:")
    target, _, attribute = spec.rpartition(":")
    return attribute if target else Path(spec).name.removesuffix(".py")


def _choose_envs(named: list[str], tables: Any, sole: Any) -> dict[str, Settings]:
    if isinstance(tables, list) and all(isinstance(spec, str) for spec in tables):
        named, tables = named or tables, {}
    if not isinstance(sole, str | None):
        raise SetupError('`env` names one environment, such as env = "sums.py". Its table would be [envs.sums].')
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SetupError('`envs` holds a table for each environment, such as [envs.sums] with env = "sums.py"')
    tables = {name: {"env": name} | table for name, table in tables.items()}
    if not named and sole is not None:
        named = [*tables, sole]
    chosen = {} if named else tables
    for text in named:
        name, equals, spec = text.partition("=")
        if not equals or "/" in name:  # A folder may be called lr=3.
            name, spec = (text, None) if text in tables else (env_name(text), text)
        if not name or spec == "":
            raise SetupError(f"{text!r} names no environment. Write ENV or NAME=ENV, such as easy=arithmetic.")
        if name in chosen:
            raise SetupError(f"two environments are named {name}. Name one yourself: NAME={spec or text}")
        chosen[name] = tables.get(name, {}) | (_anchored({"env": spec}, Path.cwd()) if spec else {})
    if not chosen:
        raise SetupError(
            "no environment was given. Name one, such as `arithmetic`, or list some under [envs] in -c FILE."
        )
    return chosen


def _from_variables(variables: Mapping[str, str]) -> Settings:
    settings: Settings = {}
    for variable, text in variables.items():
        path = variable.removeprefix(PREFIX).lower().split("__")
        if not variable.startswith(PREFIX) or not text or path[0] in _CLIENT_VARIABLES:
            continue
        if path[0] not in _TOP_LEVEL:
            # Not all are meant for us: Kubernetes sets ROLLOUTD_PORT for a service of that name.
            if hint := suggest(path[0], _TOP_LEVEL, 0.75, lambda name: PREFIX + name.upper()):
                raise SetupError(f"{variable} is not a setting.{hint}")
            log.warning("ignoring a variable that is not a setting", variable=variable)
            continue
        settings = merge_setting(settings, path, _parse_variable(variable, path, text))
    return settings


def _parse_variable(variable: str, path: list[str], text: str) -> Any:
    table = _TABLES.get(_SHORT_NAMES.get(path[0], path[0]))
    field = (table.model_fields if table else Config.model_fields | EnvConfig.model_fields).get(path[-1])
    kinds = {get_origin(kind) for kind in (field.annotation, *get_args(field.annotation))} if field else set()
    if text.lstrip().startswith(("[", "{")) and kinds & {list, dict, tuple}:
        try:
            return json.loads(text)
        except ValueError as error:
            raise SetupError(f"{variable} is not valid JSON: {error}") from None
    return [part.strip() for part in text.split(",")] if list in kinds or path == ["envs"] else text


def _normal(settings: Settings) -> Settings:
    for name, table in _SHORT_NAMES.items():
        if name in settings:
            settings = _merge(settings, {table: {name: settings[name]}})
            del settings[name]
    return settings


def _anchored(settings: Settings, folder: Path) -> Settings:
    """Make paths absolute, so that they mean the same wherever the settings are used."""
    settings = dict(settings)
    for name, value in settings.items():
        if name == "envs" and isinstance(value, dict):
            settings[name] = {env: _anchored(t, folder) if isinstance(t, dict) else t for env, t in value.items()}
        elif name == "envs" and isinstance(value, list):
            settings[name] = [_anchored({"env": spec}, folder)["env"] for spec in value]
        elif isinstance(value, str) and _is_path(name, value):
            # Not resolved: a virtual environment's python is a link, and only works as one.
            settings[name] = os.path.abspath(folder / os.path.expanduser(value))
    return settings


def _is_path(name: str, value: str) -> bool:
    match name:
        case "env":
            return value.endswith(".py") or ".py:" in value or (":" not in value and "/" in value)
        case "tasks":
            return not value.startswith("hf:")
        case "python":
            return "/" in value
        case _:
            return name in ("keys", "state_dir", "record")


def merge_setting(settings: Settings, path: list[str], value: Any) -> Settings:
    """The settings with one more value, in the nested table that `path` names."""
    for name in reversed(path):
        value = {name: value}
    return _merge(settings, value)


def _merge(under: Settings, over: Settings) -> Settings:
    merged = dict(under)
    for name, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _merge(merged[name], value) if both_tables else value
    return merged


def _unknown(name: str, known: Iterable[str], table: str) -> str:
    advice = suggest(name.replace("-", "_"), known, show="`{}`".format) or " docs/settings.md lists them."
    if table and name in _TOP_LEVEL:
        advice = " It belongs at the top of the file, above the first [table]."
    if table in ("", "model") and (flag := _PER_REQUEST.get(name.replace("-", "_"))):
        advice = f" Each request names its own model: give `rolloutd eval` {flag}."
    return f"unknown setting `{name}`{f' in [{table}]' if table else ''}.{advice}"


def _explain(error: Any, envs: dict[str, Settings]) -> str:
    path = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        model: type[BaseModel] = EnvConfig if path[0] == "envs" else _TABLES.get(path[0], Config)
        return _unknown(path[-1], model.model_fields, ".".join(path[:-1]))
    if path[0] == "envs" and len(path) > 2 and path[2] not in envs[path[1]]:
        path = path[2:]  # It was set for every environment.
    value = error["input"]
    shown = f" = {value!r}" if isinstance(value, str | int | float) else ""
    return f"bad setting {'.'.join(path)}{shown}: {error['msg'].removeprefix('Value error, ')}"
