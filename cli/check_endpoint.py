"""The part of `check` that examines the model's endpoint."""

import argparse
import asyncio

from msgspec.structs import replace

from ..inference.diagnosis import diagnose
from ..inference.discovery import ENGINES
from ..inference.settings import InferenceSettings
from ..protocol.errors import Refused, SetupError
from ..protocol.messages import ModelSpec
from .eval_report import say


def add_token_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokenizer", metavar="NAME", help="a tokenizer's name or folder: compare it with the engine, and send ids")
    add("--renderer", metavar="NAME", help="the model's family, such as qwen3 (default: detected)")
    add("--engine", choices=ENGINES, help="the engine behind a gateway (default: detected)")


def with_token_arguments(model: ModelSpec, args: argparse.Namespace) -> ModelSpec:
    if not model.base_url and (args.tokenizer or args.renderer or args.engine):
        raise SetupError("--tokenizer, --renderer and --engine describe an endpoint. Give --model and --base-url too")
    tokens = bool(args.tokenizer or args.renderer)
    return replace(model, tokens=tokens, tokenizer=args.tokenizer, renderer=args.renderer, engine=args.engine)


def check_endpoint(settings: InferenceSettings, model: ModelSpec, args: argparse.Namespace) -> bool:
    """Print the findings. Says whether any is an error."""
    if not model.base_url:
        return False
    try:
        findings = asyncio.run(diagnose(settings, model, args.sampling or {}))
    except Refused as error:
        raise SetupError(str(error)) from None
    say("\n-- endpoint")
    for finding in findings:
        say(f"{finding.topic:<10} {'' if finding.level == 'ok' else f'{finding.level}: '}{finding.text}")
    return any(finding.level == "error" for finding in findings)
