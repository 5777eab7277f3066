"""The error for an argument that a command does not take. It repeats no value, since any may be a key."""

import argparse
import re

from ..protocol.wording import suggest

_KEY = "--api-key-var", "Put the key in a variable, and give --api-key-var NAME. A command line is no place for one."
# What people type from other tools: our flag, and the advice if that flag's name is not enough.
_OTHER_NAMES: dict[tuple[str, ...], tuple[str, str]] = {
    ("--api-key", "--apikey", "--openai-api-key", "--token", "--api-token", "--api-key-env", "-k"): _KEY,
    ("--url", "--api-base", "--api-base-url", "--api-url", "--endpoint", "--host", "-b"): ("--base-url", ""),
    ("-m", "--model-name", "--model-id"): ("--model", ""),
    ("--limit", "--num-examples", "--num-samples", "--max-samples", "--n"): ("--num-tasks", ""),
    ("--rollouts", "--rollouts-per-example", "--num-rollouts", "--epochs", "--repeats"): ("--rollouts-per-task", ""),
    ("--concurrency", "--max-concurrency", "--parallel", "--max-connections", "-j"): ("--max-concurrent", ""),
    ("--temp", "-T"): ("--temperature", ""),
    ("--max-new-tokens", "--max-completion-tokens", "-t"): ("--max-tokens", ""),
    ("--headers", "--extra-headers"): ("--header", ""),
    ("--sampling-args", "--gen-kwargs", "--extra-body", "-S"): ("--sampling", ""),
    ("--env-args", "--env-arg", "-a"): ("--option", ""),
    ("--dataset", "--data"): ("--tasks", ""),
    ("--out", "--output-dir", "--save-dir"): ("--output", ""),
    ("--seed",): ("--shuffle", """Give --shuffle SEED for the tasks, or --sampling '{"seed": 7}' for the model."""),
    ("--top-p", "--top-k", "--min-p", "--stop", "--reasoning-effort", "--presence-penalty", "--repetition-penalty"): (
        "--sampling",
        """Give it in --sampling, as in '{"top_p": 0.9}'.""",
    ),
}
_FLAG = re.compile(r"--[A-Za-z][A-Za-z0-9_-]{0,30}(?=$|[=\s])|-[A-Za-z]")


def explain_unknown(parser: argparse.ArgumentParser, unknown: list[str]) -> str:
    """It names only the first flag, as the next word may be that flag's value."""
    found = next(filter(None, map(_FLAG.match, unknown)), None)
    if found is None:
        words = "1 word" if len(unknown) == 1 else f"{len(unknown)} words"
        return f"unrecognized arguments: {words} that no flag takes. Quote a value with spaces, and put flags last."
    flags, spelled = parser._option_string_actions, found[0].replace("_", "-")
    hint = suggest(spelled, [flag for flag in flags if flag.startswith("--")], 0.7) if len(spelled) > 2 else ""
    for names, (flag, advice) in _OTHER_NAMES.items():
        if spelled in names and flag in flags:
            hint = f" {advice or f'Did you mean {flag}?'}"
    return f"unrecognized arguments: {found[0]}.{hint or f' `{parser.prog} --help` lists the flags.'}"
