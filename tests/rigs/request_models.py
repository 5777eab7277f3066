"""Reads request bodies with vLLM's and SGLang's own request models. Runs in .peers/engines, which engines.sh makes.

Takes a JSON list of [engine, path, body] on stdin. For each it prints the fields that the engine would ignore and the
sampling settings that it would use, or the engine's error. Modules that the models only mention are placeholders.
"""

import importlib
import importlib.machinery
import json
import sys
import types
from unittest.mock import MagicMock

from pydantic_core import core_schema

REAL = {
    *("vllm.envs", "vllm.exceptions", "vllm.sampling_params", "vllm.v1.serial_utils", "vllm.renderers.params"),
    *("vllm.renderers.chat_utils.types", "vllm.entrypoints.generate.base.protocol"),
    *("vllm.entrypoints.serve.engine.protocol", "vllm.entrypoints.scale_out.token_in_token_out.protocol"),
    *("vllm.entrypoints.openai.chat_completion.protocol", "vllm.entrypoints.openai.completion.protocol"),
    *("sglang.api.v1.api_types", "sglang.srt.entrypoints.openai.protocol", "sglang.srt.sampling.sampling_params"),
    "sglang.srt.environ",
}
REPLACED = ("vllm", "sglang", "torch", "zmq", "cloudpickle", "PIL", "openai_harmony", "transformers")
SHOWN = ("temperature", "top_p", "top_k", "presence_penalty", "max_tokens", "max_new_tokens", "seed", "sampling_seed")


class PlaceholderType(type):
    """A class that may be called, subscripted or used in an annotation."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return placeholder(name)

    def __getitem__(cls, _):
        return cls

    def __call__(cls, *args, **options):
        return MagicMock()


def placeholder(name):
    any_value = classmethod(lambda *_: core_schema.any_schema())
    return PlaceholderType(name, (), {"__get_pydantic_core_schema__": any_value})


class PlaceholderModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if (child := f"{self.__name__}.{name}") in REAL:
            return importlib.import_module(child)
        return placeholder(name)


class Importer:
    def find_spec(self, name, path, target=None):
        if name in REAL or name.partition(".")[0] not in REPLACED:
            return None
        found = importlib.machinery.PathFinder.find_spec(name, path)
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = list((found and found.submodule_search_locations) or ())
        return spec

    def create_module(self, spec):
        return PlaceholderModule(spec.name)

    def exec_module(self, module):
        if module.__name__ == "vllm.renderers.chat_utils":
            real = importlib.import_module("vllm.renderers.chat_utils.types")
            module.ChatCompletionMessageParam = real.ChatCompletionMessageParam
            module.has_non_text_content = lambda *_: False


def read_on_vllm(path, body):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

    if path == "/inference/v1/generate":
        settings = GenerateRequest.model_validate(body).sampling_params
        ignored = body.keys() - GenerateRequest.model_fields.keys()
        return ignored | (body["sampling_params"].keys() - set(settings.__struct_fields__)), settings
    request = (CompletionRequest if path == "/v1/completions" else ChatCompletionRequest).model_validate(body)
    limit = getattr(request, "max_completion_tokens", None) or request.max_tokens
    from_model_files = {"temperature": 0.6, "top_k": 20, "presence_penalty": 1.5}
    return request.model_extra, request.to_sampling_params(limit, from_model_files)


def read_on_sglang(path, body):
    from sglang.api.v1.api_types import GenerateRequest
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
    from sglang.srt.sampling.sampling_params import SamplingParams

    if path == "/generate":
        GenerateRequest.from_json_value(body)
        return body.keys() - set(GenerateRequest.__struct_fields__), SamplingParams(**body["sampling_params"])
    kind = CompletionRequest if path == "/v1/completions" else ChatCompletionRequest
    settings = kind.model_validate(body)
    if kind is ChatCompletionRequest:
        settings = types.SimpleNamespace(**settings.to_sampling_params([], {"temperature": 0.6, "top_k": 20}))
    return body.keys() - kind.model_fields.keys(), settings


def read(engine, path, body):
    try:
        ignored, settings = (read_on_vllm if engine == "vllm" else read_on_sglang)(path, body)
    except ImportError:
        raise
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {"ignored": sorted(ignored), **{name: getattr(settings, name) for name in SHOWN if hasattr(settings, name)}}


if __name__ == "__main__":
    sys.meta_path.insert(0, Importer())
    print(json.dumps([read(*request) for request in json.load(sys.stdin)]))
