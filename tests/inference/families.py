"""Small byte-level tokenizers with the special tokens and chat formats of several model families."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

CORPUS = ["hello world, the answer is hello\nsystem user assistant model tool"] * 10

CHATML = """\
{%- set asked = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\\nAnswer in <tool_call>: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.reasoning_content and loop.index0 > asked.last %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

HEADERS = """\
{{- bos_token }}
{%- for m in messages %}
{{- '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

# As in Mistral's templates, the system prompt moves to the last user message.
MOVING = """\
{%- for m in messages[1:] %}
{%- if m.role == 'user' %}{{ '[INST]' + (messages[0].content if loop.last else '') + m.content + '[/INST]' }}
{%- else %}{{ m.content + '</s>' }}{% endif %}
{%- endfor %}"""

FAMILIES = {
    "chatml": (
        CHATML,
        {"eos_token": "<|im_end|>"},
        ["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"],
    ),
    # The token that closes a turn is not the end-of-sequence token.
    "headers": (
        HEADERS,
        {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
        [
            "<|begin_of_text|>",
            "<|end_of_text|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
            "<|eot_id|>",
            "<|eom_id|>",
        ],
        [],
    ),
    "moving": (MOVING, {"eos_token": "</s>"}, ["[INST]", "[/INST]", "</s>"], []),
}


def build(folder):
    built = {}
    for name, (template, roles, special, added) in FAMILIES.items():
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
        core.train_from_iterator(CORPUS, trainer)
        core.add_tokens(added)
        PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **roles).save_pretrained(folder / name)
        built[name] = AutoTokenizer.from_pretrained(str(folder / name))
    return built


def encode(tokenizer, *pieces):
    """Each piece by itself, so that two pieces can split a word as the tokenizer never would."""
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
