from rolloutd.protocol import redaction
from rolloutd.protocol.redaction import (
    errors_redacted,
    redacted,
    remember,
    reply_redacted,
    sought_in_replies,
)
from rolloutd.protocol.withholding import withhold, withhold_text


def test_a_short_key_leaves_errors_but_stays_in_replies_and_settings():
    assert redacted("bad key EMPTY", ["EMPTY"]) == "bad key [redacted]"
    assert withhold_text("bad key EMPTY", "EMPTY") == "bad key <withheld>"
    assert reply_redacted(b"EMPTY not-needed", sought_in_replies(["EMPTY", "not-needed"])) == b"EMPTY not-needed"
    assert withhold({"stop": "EMPTY"}, "EMPTY") == {"stop": "EMPTY"}
    assert withhold({"note": "12345678"}, "12345678") == {"note": "<withheld>"}


def test_remembered_secrets_leave_errors_whole_and_only_errors():
    try:
        remember(["hunter2", None, "hunter2-and-more"])
        record = {"errors": [{"message": "hunter2-and-more"}], "prompt": "hunter2"}
        assert errors_redacted(record) == {"errors": [{"message": "[redacted]"}], "prompt": "hunter2"}
    finally:
        redaction._remembered.clear()
