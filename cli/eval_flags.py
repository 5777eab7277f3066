"""The flags that describe an eval, and the plan that they make with a stored one."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from ..evals.plan import DEFAULT_CONCURRENCY, Plan, PlannedEnv, PlannedModel, Shuffle
from ..inference.endpoint import parse_url
from ..protocol.errors import SetupError
from ..protocol.withholding import WITHHELD, withheld
from .eval_daemon import EvalDaemon


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 to {2**31 - 1}, not {text!r}")
    return int(text)


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError(f"needs a finite number, not {text!r}")
    return value


def seconds(text: str) -> float:
    if (value := number(text)) <= 0:
        raise argparse.ArgumentTypeError(f"needs more than 0 seconds, not {text!r}")
    return value


def rate(text: str) -> float:
    amount, _, unit = text.partition("/")
    per = {"": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}.get(unit)
    if not per or (value := number(amount)) <= 0:
        raise argparse.ArgumentTypeError(f"needs a rate above 0, such as 5 (a second) or 40/min, not {text!r}")
    return value / per


def json_object(text: str) -> dict[str, Any]:
    def refuse(found: str) -> NoReturn:
        raise ValueError(f"found {found}")

    try:
        value = json.loads(text, parse_constant=refuse)
        return value if isinstance(value, dict) else refuse(f"a {type(value).__name__}")
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"""needs a JSON object, as in '{{"temperature": 0.7}}' ({error})""") from None


def temperature(text: str) -> float:
    if (value := number(text)) < 0:
        raise argparse.ArgumentTypeError(f"needs 0 or more, not {text!r}")
    return value


def seed(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"takes a whole number as its seed, not {text!r}. Put ENV before the flags")
    return int(text)


def header(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"\s*([A-Za-z0-9_.-]+)\s*[:=]\s*([!-~](?:[ -~]*[!-~])?)\s*", text)):
        # The text is not repeated, as it may hold a key.
        raise argparse.ArgumentTypeError("needs a name and a value in ASCII, in quotes, as in 'X-Team: search'")
    if found[2].lower() in ("bearer", "basic"):  # The shell has split the key off, and it would be taken for ENV.
        raise argparse.ArgumentTypeError("needs quotes around the whole header, as in 'Authorization: Bearer KEY'")
    return found[1], found[2]


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--temperature", metavar="T", type=temperature, help="for each model call (default: the endpoint's)")
    add("--max-tokens", metavar="N", type=count, help="the most tokens in one reply (default: the endpoint's)")
    add("--sampling", metavar="JSON", type=json_object, help="other fields for each model call, such as top_p")


def given_sampling(args: argparse.Namespace, stored: dict[str, Any]) -> dict[str, Any]:
    """--sampling takes the place of the stored fields, and --temperature and --max-tokens add to either."""
    fields = {name: value for name in ("temperature", "max_tokens") if (value := getattr(args, name)) is not None}
    for name, value in (args.sampling or {}).items():
        own = "max_tokens" if name == "max_completion_tokens" else name
        if own in fields and (own != name or fields[own] != value):
            raise SetupError(f"--{own.replace('_', '-')} and --sampling both set {name}. Give it once.")
    return (stored if args.sampling is None else args.sampling) | fields


def add_endpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", metavar="URL", help="an OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1")
    add("--api-key-var", metavar="NAME", help="the variable that holds the endpoint's key (default: no key)")
    add(
        "-H",
        "--header",
        dest="headers",
        metavar="'NAME: VALUE'",
        type=header,
        action="append",
        help="send this header with each model call; may be repeated",
    )


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `rescore` takes too."""
    add_endpoint_arguments(parser)
    add = parser.add_argument
    add("--max-concurrent", metavar="N", type=count, help=f"rollouts at once (default: {DEFAULT_CONCURRENCY})")
    add(
        "--timeout", metavar="SECONDS", type=seconds, help="the limit for one rollout, or for one group (default: 3600)"
    )
    add("--model-concurrency", dest="concurrency", metavar="N", type=count, help="model calls at once (default: any)")
    add("--model-rate", dest="rate", metavar="N", type=rate, help="model calls a second, or as 40/min (default: any)")
    add("--pass-threshold", metavar="REWARD", type=number, help="the least reward that passes, for pass@k (default: 1)")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="the model's name at the endpoint, or `toy` for a stand-in that needs none")
    add("-n", "--num-tasks", metavar="TASKS", type=count, help="use the first TASKS tasks (default: all)")
    add("-r", "--rollouts-per-task", metavar="ROLLOUTS", type=count, help="rollouts for each task (default: 1)")
    add("--shuffle", metavar="SEED", type=seed, nargs="?", const=0, help="shuffle the tasks before -n (seed 0 if none)")
    add_sampling_arguments(parser)
    add("--tokens", action="store_true", default=None, help="record token ids and logprobs")
    add("--tokenizer", metavar="NAME", help="a tokenizer's name or folder, to send token ids; implies --tokens")
    add("--renderer", metavar="NAME", help="the model's family, such as qwen3 (default: detected); implies --tokens")


def plan_from_flags(args: argparse.Namespace, target: EvalDaemon, stored: Plan | None) -> Plan:
    """In a new plan, `env` and the counts of tasks stay provisional until the daemon describes the environment."""

    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name, None)) is not None}

    if stored is None and not args.model:
        raise SetupError("give --model NAME with --base-url URL, or --model toy for a first run.")
    base = stored or Plan(num_tasks=1, rollouts_per_task=1, model=PlannedModel(""), env=PlannedEnv("", False, {}))
    model = replace(base.model, **given("base_url", "api_key_var", "tokens", "tokenizer", "concurrency", "rate"))
    model.name = given("model").get("model", model.name)
    model.headers = model.headers | dict(args.headers or ())
    if renderer := given("renderer").get("renderer"):
        model.tokens, model.renderer = True, renderer
    if tokenizer := given("tokenizer").get("tokenizer"):
        model.tokens = True
        if target.config and Path(tokenizer).exists():
            model.tokenizer = str(Path(tokenizer).resolve())
    plan = replace(
        base,
        **given("num_tasks", "rollouts_per_task", "max_concurrent", "timeout", "pass_threshold"),
        model=model,
        budgets=target.budgets,
        workdir=target.config and str(target.workdir),
        daemon=target.stored_settings(),
        connect=target.connect,
    )
    check_model(plan.model)
    if args.command != "eval":  # A rescore samples nothing.
        return plan
    plan.sampling = given_sampling(args, base.sampling)
    if args.shuffle is not None:
        plan.shuffle = Shuffle(args.shuffle, base.shuffle.tasks if base.shuffle else 1)
    if list(withheld(plan.sampling)):
        raise SetupError("--sampling held a secret, which config.toml does not keep. Give --sampling again.")
    if names := [name for (name,) in withheld(model.headers)]:
        raise SetupError(f"config.toml does not keep a header's value. Give --header again for {', '.join(names)}.")
    return plan


def check_model(model: PlannedModel) -> None:
    if model.is_toy:
        if model.renderer and not model.tokenizer:
            raise SetupError("--renderer needs a tokenizer, and the toy model has none. Give --tokenizer too.")
        return
    if model.base_url is None:
        raise SetupError(f"--model {model.name} needs --base-url, as in http://127.0.0.1:8000/v1. There is no default.")
    if WITHHELD in model.base_url:
        raise SetupError("--base-url held a secret, which config.toml does not keep. Give --base-url again.")
    try:
        parse_url(model.base_url)
    except ValueError as error:
        raise SetupError(f"--base-url: {error}.") from None
