"""Which models a request may name. These checks open no connection."""

import pytest
from pydantic import ValidationError

from rolloutd.inference.engine import Inference
from rolloutd.inference.settings import InferenceSettings
from rolloutd.protocol.errors import BadRequest, Forbidden
from rolloutd.protocol.messages import ModelSpec


def check(model, **settings):
    Inference(InferenceSettings(**{"allowed_urls": ["https://models.example/team/"], **settings})).check(model)


@pytest.mark.parametrize(
    "url",
    ["https://models.example/team", "HTTPS://Models.Example:443/team/v1/", "https://models.example/team/v1?version=2"],
)
def test_urls_under_an_allowed_one_pass(url):
    check(ModelSpec("policy", url))


@pytest.mark.parametrize(
    "url",
    [
        "http://models.example/team/v1",
        "https://models.example:8443/team/v1",
        "https://models.example.other.example/team/v1",
        "https://other-models.example/team/v1",
        "https://mоdels.example/team/v1",  # A Cyrillic letter.
        "https://models.example@other.example/team/v1",
        "https://other.example\\@models.example/team/v1",
        "https://other.example#@models.example/team/v1",
        "https://other.example/?https://models.example/team/v1",
        "https://models.example/teammate/v1",
        "https://models.example/team/../admin",
        "https://models.example/team/%2e%2e/admin",
        "https://models.example/team/..%2fadmin",
        "https://models.example/team/%252e%252e/admin",
        "https://models.example/team/..;/admin",
        "https://models.example/team/..\\admin",
    ],
)
def test_other_urls_are_refused(url):
    with pytest.raises((Forbidden, BadRequest)):
        check(ModelSpec("policy", url))


def test_an_empty_list_allows_only_models_with_no_url():
    check(ModelSpec("toy"), allowed_urls=[])
    check(ModelSpec("policy", callback=True), allowed_urls=[])
    with pytest.raises(Forbidden, match="allowed_urls"):
        check(ModelSpec("toy", "https://models.example/team"), allowed_urls=[])


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        (ModelSpec("policy"), "no default endpoint"),
        (ModelSpec("policy", "localhost:8000/v1"), "http://"),
        (ModelSpec("policy", "http://localhost:99999/v1"), "port"),
        (ModelSpec("policy", "http://me:hunter22@localhost/v1"), "api_key"),
        (ModelSpec("policy", "http://localhost/v1", "hunter22\r\nx: y"), "one line"),
        (ModelSpec("policy", "http://localhost/v1", headers={"Host": "other.example"}), "host"),
        (ModelSpec("policy", "http://localhost/v1", engine="vlm"), "vllm"),
    ],
)
def test_a_bad_model_is_refused_with_the_fix(model, fix):
    with pytest.raises(BadRequest, match=fix) as caught:
        check(model, allowed_urls=None)
    assert "hunter22" not in str(caught.value)


def test_tokenizers_can_be_restricted():
    check(ModelSpec("a/b", callback=True), allowed_tokenizers=["a/b"])
    with pytest.raises(Forbidden, match="allowed_tokenizers"):
        check(ModelSpec("a/b", callback=True, tokenizer="c/d"), allowed_tokenizers=["a/b"])


@pytest.mark.parametrize("url", ["models.example", "https://*.example/"])
def test_a_bad_allowed_url_is_found_at_the_start(url):
    with pytest.raises(ValidationError, match="one host"):
        InferenceSettings(allowed_urls=[url])
