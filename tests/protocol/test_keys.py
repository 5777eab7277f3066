import pytest

from rolloutd.protocol import SetupError
from rolloutd.protocol.keys import ClientKey, parse_client_key

FILE = f'public_key = "{"p" * 40}"\nsecret_key = "{"s" * 40}"\nserver_key = "{"d" * 40}"\n'


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode(),
        FILE.replace(" ", "\xa0").encode(),
    ],
)
def test_a_key_reads_however_it_was_copied(data):
    assert parse_client_key(data, "client.key") == ClientKey("p" * 40, "s" * 40, "d" * 40)


def test_a_damaged_key_names_the_line_and_not_the_secret():
    with pytest.raises(SetupError, match=r"client\.key is not valid TOML at line 2") as raised:
        parse_client_key(FILE.replace('"s', "s").encode(), "client.key")
    assert "sss" not in str(raised.value)
