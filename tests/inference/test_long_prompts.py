"""A prompt that is built from a window has the text of one that is built from the whole conversation."""

import random
import shutil

import pytest

from rolloutd.inference.prefixes import PrefixCache
from rolloutd.inference.tokens.id_json import IdEncoder
from rolloutd.inference.tokens.loading import load_template
from rolloutd.inference.tokens.prompts import PromptBuilder, WindowCheck
from rolloutd.inference.tokens.rows import Earlier
from rolloutd.protocol.codec import to_json
from rolloutd.protocol.tokens import pack_ids, unpack_ids
from tests.inference.families import CHATML, encode
from tests.inference.sessions import user

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
# Each reads messages that a window leaves out.
FAR_READING = {
    "numbered": CHATML.replace(
        "{{- m.content }}", "{{- (loop.index0 ~ ' ' if m.role != 'assistant' else '') ~ m.content }}"
    ),
    "switched": CHATML.replace(
        "assistant\\n' }}{% endif %}",
        "assistant\\n' ~ ('ok' if messages | selectattr('content', 'eq', 'result 20') | list else '') }}{% endif %}",
    ),
    "sliding": CHATML.replace("{{- m.content }}", "{{- '' if m.role == 'user' and loop.revindex > 9 else m.content }}"),
}


def play(template, tokenizer, seed, tools=0.5, reasoning=0.5, turns=40):
    """Yields each prompt, the same without windows, and the ids so far."""
    dice, check = random.Random(seed), WindowCheck()
    messages, earlier = [{"role": "system", "content": "Be brief."}, user("hello")], None
    for turn in range(turns):
        prompt = template.prompt(messages, TOOLS, earlier, check)
        so_far = earlier.prompt_ids + earlier.token_ids if earlier else b""
        yield prompt, template.prompt(messages, TOOLS, earlier, WindowCheck(passed=False)), so_far
        thought = f"<think>\nthought {turn}\n</think>\n\n" if dice.random() < reasoning else ""
        calls = dice.random() < tools
        pieces = ["h", f"ello {turn}"] if dice.random() < 0.2 else [f"hello {turn}"]
        ids = encode(tokenizer, thought, *pieces, "\n" + CALL if calls else "", "<|im_end|>")
        reply = template.parse(prompt, ids, TOOLS, ()) | {"role": "assistant"}
        for call in reply["tool_calls"]:
            call["function"]["arguments"] = "{}"
        assert bool(reply["tool_calls"]) == calls
        messages = [*messages, reply, {"role": "tool" if calls else "user", "content": f"result {turn}"}]
        earlier = Earlier(len(messages) - 1, reply, prompt, pack_ids(ids))


@pytest.mark.parametrize("renderer", [None, "qwen3"])
@pytest.mark.parametrize(("tools", "reasoning"), [(0, 0), (0, 1), (1, 1), (0.7, 0.1), (0.5, 0.5)])
def test_windows_give_the_same_text_and_break_no_more_rows(tokenizers, renderer, tools, reasoning):
    tokenizer = tokenizers["chatml"]
    template = load_template(tokenizer.name_or_path, renderer, None)
    for prompt, whole, so_far in play(template, tokenizer, 0, tools, reasoning):
        assert prompt.startswith(so_far) == whole.startswith(so_far)
        assert tokenizer.decode(unpack_ids(prompt)) == tokenizer.decode(unpack_ids(whole))


@pytest.mark.parametrize("name", FAR_READING)
def test_a_template_that_reads_far_back_is_obeyed(tokenizers, tmp_path, name):
    tokenizer = tokenizers["chatml"]
    folder = shutil.copytree(tokenizer.name_or_path, tmp_path / name)
    assert FAR_READING[name] != CHATML
    (folder / "chat_template.jinja").write_text(FAR_READING[name])
    for prompt, whole, _ in play(load_template(str(folder), None, None), tokenizer, 0, tools=0, reasoning=0):
        assert tokenizer.decode(unpack_ids(prompt)) == tokenizer.decode(unpack_ids(whole))


@pytest.mark.parametrize(("renderer", "reasoning"), [(None, 0), (None, 1), ("qwen3", 0), ("qwen3", 1)])
def test_a_long_conversation_is_seldom_rendered_whole(tokenizers, monkeypatch, renderer, reasoning):
    tokenizer, lengths = tokenizers["chatml"], []
    template, build = load_template(tokenizer.name_or_path, renderer, None), PromptBuilder.build
    append = PromptBuilder._append

    def only_with_windows(self, messages, tools, earlier, check):
        return build(self, messages, tools, earlier, check) if check.passed else b""

    monkeypatch.setattr(PromptBuilder, "build", only_with_windows)
    monkeypatch.setattr(PromptBuilder, "_append", lambda *args: lengths.append(len(args[1])) or append(*args))
    assert all(prompt for prompt, _, _ in play(template, tokenizer, 0, 0, reasoning, turns=100))
    assert [length for length in lengths if length > 16] == [26, 54, 110]  # Before 28, 56 and 112 messages.


def test_ids_are_encoded_alike_as_a_prompt_grows_shrinks_and_changes():
    dice, encoder, ids = random.Random(0), IdEncoder(), []
    for kept, added in [(0, 0), (0, 512), (512, 1), (513, 2000), (1024, 5), (1000, 1500), (2500, 0), (700, 0), (0, 3)]:
        ids = ids[:kept] + [dice.randrange(150_000) for _ in range(added)]
        assert encoder.encode(pack_ids(ids)) == (len(ids), to_json(ids))


@pytest.mark.parametrize(("echo", "left"), [([1, 2], None), ([1, 2, 3], [1, 2, 3]), ([1, 22], [1, 22]), ([1], [1])])
def test_only_an_exact_echo_of_the_prompt_goes_unread(echo, left):
    def reply(ids):
        return to_json({"text": '"prompt_token_ids":[1,2]', "prompt_token_ids": ids})

    assert IdEncoder().encode(pack_ids([1, 2])).without_echo(reply(echo)) == reply(left)


def test_the_cache_knows_a_conversation_up_to_its_first_edit():
    cache, one, other = PrefixCache(), [*map(user, "abcde")], [*map(user, "abxyz")]
    cache.keep(one, [*"ABCDE"])
    cache.keep(other, [*"ABXYZ"])
    assert ["".join(cache.find([*map(user, text)])) for text in ("abcdef", "abxy", "abcxe", "z")] == [
        "ABCDE",
        "ABXY",
        "ABC",
        "",
    ]
