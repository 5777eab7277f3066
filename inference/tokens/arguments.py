"""The arguments of an XML tool call. Every value in one is bare text, so only the tool's schema can tell its type."""

import re
from typing import Any

from ...protocol.codec import DecodeError, from_json
from ..call import Tools

_QWEN = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GLM = re.compile(r"<arg_key>\s*(.*?)\s*</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Jinja templates show earlier calls with these.
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}
_MAX_DEPTH = 8  # A schema may refer to itself.


def xml_arguments(raw: str, name: str, tools: Tools) -> dict[str, Any] | None:
    """None unless the call is in Qwen3.5's or GLM's format. A malformed value stays text, for the tool to refuse."""
    opening = raw.lstrip()
    if opening.startswith("<function="):
        pairs = _QWEN.findall(raw)
    elif opening.removeprefix(name).lstrip().startswith("<arg_key>"):
        pairs = _GLM.findall(raw)
    else:
        return None
    functions = (tool.get("function") or tool for tool in tools or ())
    schema = next((function.get("parameters") for function in functions if function.get("name") == name), None)
    properties = _child(schema, "properties")
    return {key: _value(text, _types(_child(properties, key), schema)) for key, text in pairs}


def _value(text: str, types: set[str]) -> Any:
    if types == {"string"}:
        return text
    try:
        value = from_json(text)
    except DecodeError:
        return text if not types or "string" in types else _PYTHON_WORDS.get(text.strip(), text)
    if "string" in types and (isinstance(value, str) or not types & _JSON_TYPES[type(value)]):
        return text
    return value


def _types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """The JSON types that a schema allows, or none if it does not say."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return set()
    declared = schema.get("type")
    types = {kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)}
    for choice in _items(schema, "enum"):
        types |= _JSON_TYPES.get(type(choice), set())
    branches = [*_items(schema, "anyOf"), *_items(schema, "oneOf"), *_items(schema, "allOf")]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = _child(target, step)
        branches.append(target)
    return types.union(*(_types(branch, root, depth + 1) for branch in branches))


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _items(schema: dict[str, Any], key: str) -> list[Any]:
    return items if isinstance(items := schema.get(key), list) else []
