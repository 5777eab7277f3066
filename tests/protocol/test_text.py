import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolloutd.protocol.text import decode_text, parse_toml

TEXTS = [
    "é",
    r"$\frac{é}{x^2} \$3*y_1^{2}$ ~ €",
    "x=a*b+c^d%e;#é!?@$",
    '<meta charset="windows-1252"> é',
    "🙂👍🏽∀∃∑∫",
    "二足す二はいくつですか。",
    "Сколько",
    "दो और दो कितने",
    "\x1b[0m\x07\x01\x02\0é",
]


@given(st.text().filter(lambda text: "\r" not in text and not {"\0", "\ufeff"} & set(text[:2])))
def test_any_utf8_is_read_as_utf8(text):
    assert decode_text(text.encode()) == (text, "utf_8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("rows", [0, 1, 500])
def test_unicode_reads_the_same_however_noisy_its_text(encoding, rows):
    for text in (f"prompt,answer\n{row * rows}" for row in TEXTS):
        assert decode_text(text.encode(encoding))[0] == text


def test_one_accent_at_the_end_of_a_large_file_decides_its_encoding():
    text = "x=a*b+c^d%e;#!?@$\n" * 600_000 + "é"
    assert decode_text(text.encode()) == (text, "utf_8")
    assert decode_text(text.encode("cp1252")) == (text, "cp1252")


def test_settings_must_be_unicode():
    with pytest.raises(ValueError, match="not UTF-8"):
        parse_toml("name = 'Сколько'".encode("cp1251"))


@pytest.mark.parametrize("encoding", ["shift_jis", "cp1250", "cp1252", "utf-8-sig", "utf-16"])
def test_a_key_file_may_have_a_comment_in_any_code_page(encoding):
    data = "# Ťažký kľúč、鍵\nkey = 'abc'\n".encode(encoding, "ignore")
    assert parse_toml(data, ascii_values=True) == {"key": "abc"}


def test_importing_a_client_does_not_load_the_decoder():
    program = "import sys, rolloutd.clients; sys.exit('charset_normalizer' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
