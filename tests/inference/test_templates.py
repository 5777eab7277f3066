"""Tool calls and end tokens in the formats of real model families."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from rolloutd.inference.faults import ModelFailure
from rolloutd.inference.tokens.loading import load_template
from rolloutd.protocol.tokens import unpack_ids
from tests.inference.families import encode
from tests.inference.sessions import user
from tests.inference.test_tokens import TOOLS

# As in Qwen3.5's template, arguments are listed one by one, which fails unless they are a mapping.
XML = """\
{%- if tools %}{{ '<tool_call><function=NAME> ' + tools | tojson }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}
{%- for call in m.tool_calls or [] %}
{%- for key, value in call.function.arguments | items %}{{ key }}{% endfor %}{% endfor %}
{{- '<|im_end|>\\n' }}{% endfor %}"""
OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.fixture(scope="module")
def xml(tokenizers, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(tokenizers["chatml"].name_or_path)
    tokenizer.add_tokens(["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"])
    tokenizer.add_tokens(["<|user|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], True)
    tokenizer.chat_template = XML
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("xml"))
    return AutoTokenizer.from_pretrained(str(folder))


@pytest.fixture(scope="module", params=[None, "qwen3.5", {"name": "default", "tool_parser": "glm"}], ids=str)
def read_value(request, xml):
    template = load_template(xml.name_or_path, request.param, None)

    def read(schema, text):
        parameters = {"properties": {"x": schema}, "$defs": {"Size": {"enum": ["1", "2"]}}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        call = f"\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n"
        if isinstance(request.param, dict):
            call = f"f\n<arg_key>x</arg_key>\n<arg_value>{text}</arg_value>\n"
        (found,) = template.parse(b"", encode(xml, f"<tool_call>{call}</tool_call><|im_end|>"), tools, ())["tool_calls"]
        return found["function"]["arguments"]["x"]

    return read


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (OPTIONAL_TEXT, "a b", "a b"),
        (OPTIONAL_TEXT, "12", "12"),
        (OPTIONAL_TEXT, '"quoted"', '"quoted"'),
        (OPTIONAL_TEXT, "null", None),
        ({"type": ["string", "null"]}, "a b", "a b"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "string"}, "    indented\n", "    indented\n"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"$ref": "#/$defs/Size"}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1, 2]", [1, 2]),
        ({"type": "integer"}, "twelve", "twelve"),  # The tool then tells the model what is wrong.
        ({}, "a b", "a b"),
    ],
)
def test_an_xml_calls_values_take_their_types_from_the_schema(read_value, schema, text, value):
    assert repr(read_value(schema, text)) == repr(value)


def test_xml_inside_a_json_calls_text_stays_text(tokenizers):
    tokenizer, arguments = tokenizers["chatml"], {"a": "<function=add><parameter=b>1</parameter>"}
    ids = encode(tokenizer, f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments})}</tool_call>")
    message = load_template(tokenizer.name_or_path, None, None).parse(b"", ids, TOOLS, ())
    assert message["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_template_that_refuses_a_malformed_call_still_renders_the_rest(xml):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "[1]"}}
    messages = [user("add"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Error: no"}]
    assert "Error: no" in xml.decode(unpack_ids(load_template(xml.name_or_path, None, None).prompt(messages, TOOLS)))


def test_a_template_that_does_not_show_tools_is_an_error(tokenizers):
    template = load_template(tokenizers["headers"].name_or_path, {"name": "default", "tool_parser": "qwen3"}, None)
    assert template.prompt([user("hi")], None, None)
    for _ in range(2):
        with pytest.raises(ModelFailure, match="does not show tools"):
            template.prompt([user("hi")], TOOLS, None)


@pytest.mark.parametrize("renderer", [None, "qwen3"])
@pytest.mark.parametrize("end", ["<|endoftext|>", "<|user|>"])
def test_a_second_end_token_is_a_stop_id_and_leaves_the_text(xml, renderer, end):
    template, ids = load_template(xml.name_or_path, renderer, None), encode(xml, "hello", end)
    assert (ids[-1] in template.stop_ids, template.parse(b"", ids, None, ())["content"]) == (True, "hello")


def test_the_models_files_may_name_any_end_token(xml, tmp_path):
    folder, ids = shutil.copytree(xml.name_or_path, tmp_path / "model"), encode(xml, "hello<|video_pad|>")
    assert ids[-1] not in load_template(str(folder), None, None).stop_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [xml.eos_token_id, ids[-1]]}))
    template = load_template(str(folder), None, None)
    assert (ids[-1] in template.stop_ids, template.parse(b"", ids, None, ())["content"]) == (True, "hello")
