import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.protocol import Trace
from rolloutd.protocol.codec import DecodeError, EncodeError, from_json, pack, to_json, unpack
from rolloutd.protocol.tokens import TokenRow, pack_ids, pack_logprobs

text = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\ud800"))
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**200), 2**200) | st.floats(allow_nan=False) | text,
    lambda inner: st.lists(inner) | st.dictionaries(text, inner),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None)
@given(values, text)
def test_any_value_and_text_cross_the_wire_unchanged(value, completion):
    trace = Trace(completion=completion, info={"value": value}, token_rows=[TokenRow(b"\xff" * 4, b"\1", bytes(4))])
    assert unpack(pack(trace), Trace) == trace


@pytest.mark.parametrize("completion", ["plain", "nul \0 and \ud800 alone"])
def test_json_is_one_standard_line_that_reads_back(completion):
    info = {
        "big": -(2**100),
        "numpy": [np.float32(0.5), np.int64(3), np.bool_(True), np.arange(2)],
        "nan": float("nan"),
    }
    trace = Trace(completion=completion, info=info, token_rows=[TokenRow(b"\xff" * 4, b"\1", bytes(4))])
    line = to_json(trace)
    assert json.loads(line.decode(), parse_constant=pytest.fail)["completion"] == completion
    trace.info = {"big": -(2**100), "numpy": [0.5, 3, True, [0, 1]], "nan": None}
    assert from_json(line, Trace) == trace


@pytest.mark.parametrize("encode", [pack, to_json])
@pytest.mark.parametrize("beside", ["", "\ud800"])
def test_a_value_with_no_form_is_named(encode, beside):
    with pytest.raises(EncodeError, match="type object"):
        encode([beside, object()])
    loop = [beside]
    loop.append(loop)
    with pytest.raises(EncodeError):
        encode(loop)


@pytest.mark.parametrize("data", [b"", b"\xc1", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xa1\xff", b"\xd4\x09\0"])
def test_bad_msgpack_is_one_kind_of_error(data):
    with pytest.raises(DecodeError):
        unpack(data)


def test_a_sequence_shares_its_opening_untrained_and_arrays_are_views():
    first = TokenRow(pack_ids([5, 6, 7]), b"\0\1\1", pack_logprobs([0, -0.5, -1]))
    trace = Trace(token_rows=[first, TokenRow(pack_ids([9]), b"\1", pack_logprobs([-2]), parent=0, shared=2)])
    second = trace.sequences()[1]
    assert (second.token_ids, second.mask, second.logprobs) == ([5, 6, 9], [0, 0, 1], [0, 0, -2])
    arrays = trace.sequences(arrays=True)[0]
    assert arrays.token_ids.base is first.token_ids
    assert arrays.logprobs.tolist() == [0, -0.5, -1]
    assert [arrays == row for row in (*trace.sequences(), *trace.sequences(arrays=True))] == [True, False] * 2


def test_keys_that_json_lacks_become_text():
    value = {"seen": [{(1, 2): "wall", None: 1, True: 2, 3: 4}]}
    assert to_json(unpack(pack(value))) == b'{"seen":[{"[1, 2]":"wall","null":1,"true":2,"3":4}]}'
