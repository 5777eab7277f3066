"""The text of a long rollout: about 200 tokens from the model and 200 from the environment in each turn."""

import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

_WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
WORDS_A_MESSAGE = 190
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Look.", "parameters": {"type": "object", "properties": {}}},
    }
]


def passage(number: int, words: int = WORDS_A_MESSAGE) -> str:
    start = number * WORDS_A_MESSAGE % (len(_WORDS) - WORDS_A_MESSAGE)
    return " ".join(_WORDS[start : start + words])


def build_tokenizer(folder: str) -> None:
    """Qwen3's special tokens and number of merges, as far as the standard library's source yields them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    from tests.inference.families import FAMILIES

    template, roles, special, added = FAMILIES["chatml"]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=151_643, initial_alphabet=alphabet, show_progress=False)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-r]*/*.py"))
    core.train_from_iterator((file.read_text(errors="replace") for file in files), trainer)
    core.add_special_tokens(special)
    core.add_tokens(added)
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **roles).save_pretrained(folder)


if __name__ == "__main__":
    build_tokenizer(sys.argv[1])
