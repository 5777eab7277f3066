import codecs
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.evals.plan import PlannedModel, dump_plan, load_plan
from rolloutd.protocol.errors import SetupError
from rolloutd.protocol.withholding import withheld, withhold
from tests.evals.runs import plan_of

TEXT = st.text('a.é"\\\n\r\0\x7f\ud800 ', max_size=4) | st.just("$json")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.dictionaries(TEXT, JSON, max_size=3))
def test_any_sampling_json_survives_toml(sampling):
    plan = plan_of(sampling=sampling)
    assert load_plan(dump_plan(plan), "config.toml") == plan


def test_plain_settings_are_plain_toml():
    stored = tomllib.loads(dump_plan(plan_of(sampling={"top_p": 0.5, "stop": None})).decode())
    assert (stored["format"], stored["sampling"]) == (1, {"top_p": 0.5, "stop": {"$json": "null"}})


def test_secrets_are_withheld_wherever_they_are():
    options = {
        "judge_api_key": "S3CRET",
        "hfToken": "S3CRET",
        "headers": {"Authorization": "S3CRET", "X-Api-Key": "S3CRET"},
        "database": "postgres://me:S3@CRET@db/name",
        "note": "uses the-S3CRET-of-the-model",
        "words": ["sk-S3CRET" + "x" * 20],
    }
    plan = plan_of(
        model=PlannedModel("m", "https://me:S3CRET@host/v1?api-key=S3CRET&api-version=1", "MY_KEY"),
        sampling={"api_key": "S3CRET"},
        daemon={"envs": {"password": {"env": "password.py", "options": options}}},
    )
    data = dump_plan(plan, "the-S3CRET-of-the-model")
    assert b"CRET" not in data
    stored = load_plan(data, "config.toml")
    assert stored.model == PlannedModel("m", "https://<withheld>@host/v1?api-key=<withheld>&api-version=1", "MY_KEY")
    assert {path[3] for path in withheld(stored.daemon)} == set(options)


def test_settings_that_only_sound_secret_stay():
    values = {
        "max_tokens": 5,
        "eos_token": "</s>",
        "answer_key": "a",
        "api_key_var": "K",
        "monkey": "x",
        "tokenizer": "t",
    }
    assert withhold(values) == values


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_a_config_that_an_editor_saved_reads_the_same(resave):
    plan = plan_of(sampling={"stop": ["é\n", "\u2028"]})
    assert load_plan(resave(dump_plan(plan)), "config.toml") == plan


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"format = 1", b"format = 2", "has format 2, and this rolloutd reads format 1"),
        (b"format = 1", b"", "no `format`"),
        (b'"policy"', b'"other"', "its model changed by an edit"),
        (b"[model]", b"[sampling]\ntop_p = 1\n[model]", "its sampling changed by an edit"),
        (b"num_tasks = 2", b"num_tasks = 0", "num_tasks"),
        (b"num_tasks = 2", b"num_tasks = 2\nmax_concurent = 4", "max_concurent"),
        (b"num_tasks = 2", b"num_tasks = ", "line 3"),
        (b"num_tasks = 2", b"num_tasks = 9999999999999", "Lower -n or -r"),
    ],
)
def test_a_broken_config_names_its_fault(old, new, message):
    with pytest.raises(SetupError, match=message):
        load_plan(dump_plan(plan_of()).replace(old, new), "config.toml")
