import json
import os
import signal
import stat
import tomllib

import msgpack
import pytest
from aiohttp import web

from rolloutd.clients import AsyncClient, Client, Forbidden, Model
from rolloutd.server.access.keys import make_keys
from rolloutd.server.access.zap import Role
from tests.daemon import Daemon, free_port, rolloutd, until
from tests.endpoint import ScriptedEndpoint
from tests.rigs import netns
from tests.server.stage import PUPPET, TOY, dealer, receive, request


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access") / "keys"
    assert rolloutd("keygen", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def endpoint():
    def quote_the_key(body):
        return web.json_response({"error": {"message": "bad key sk-very-secret"}}, status=401)

    with ScriptedEndpoint(quote_the_key) as running:
        yield running


@pytest.fixture(scope="module")
def locked(keys, endpoint):
    args = PUPPET, "--workers", "1", "--keys", keys, "--allow-url", endpoint.url, "--log-level", "debug"
    with Daemon(*args, address=f"tcp://127.0.0.1:{free_port()}", key=keys / "client.key") as running:
        yield running


def curve(file):
    key = tomllib.loads(file.read_text())
    return {f"curve_{name.replace('_', '')}": value.encode() for name, value in key.items()}


@pytest.mark.rig
@pytest.mark.parametrize(
    ("flags", "words"),
    [([], ["rolloutd keygen", "--keys", "--allow "]), (["--allow", "127.0.0.1"], ["--allow-url"])],
)
def test_a_bind_beyond_loopback_needs_access_rules(flags, words):
    with netns.loopback_only():
        result = rolloutd("serve", PUPPET, "--bind", "tcp://0.0.0.0:5000", *flags)
    assert result.returncode == 2
    assert all(word in result.stderr for word in words)


def test_keys_are_private_and_never_overwritten(keys):
    before = {file.name: file.read_text() for file in keys.iterdir()}
    assert {stat.S_IMODE(file.stat().st_mode) for file in keys.iterdir()} == {0o600}
    assert rolloutd("keygen", keys).returncode == 2
    assert {file.name: file.read_text() for file in keys.iterdir()} == before


@pytest.mark.parametrize(
    ("which", "words"), [("none", "needs a key"), ("unlisted", "not listed"), ("another daemon's", "another daemon")]
)
async def test_a_wrong_or_missing_key_is_a_clear_error(locked, keys, tmp_path, which, words):
    _, file = make_keys(tmp_path, {"stranger": Role.CLIENT})
    if which == "unlisted":
        theirs, ours = (curve(each)["curve_serverkey"].decode() for each in (file, keys / "client.key"))
        file.write_text(file.read_text().replace(theirs, ours))
    async with AsyncClient(locked.address, key=None if which == "none" else file) as client:
        for _ in range(2):
            with pytest.raises(Forbidden, match=words):
                await client.run_rollout(0, model=TOY, timeout=60)


def test_drain_and_reload_need_an_operator(locked, keys):
    for order in ("drain", "reload"):
        refused = rolloutd(order, "--connect", locked.address, "--key", keys / "client.key")
        assert (refused.returncode, "operator.key" in refused.stderr) == (1, True)
    assert rolloutd("reload", "--connect", locked.address, "--key", keys / "operator.key").returncode == 0
    assert locked.status()["ready"]


def test_a_reload_takes_up_added_and_removed_keys(locked, keys):
    before = (keys / "server.key").read_text()
    assert rolloutd("keygen", keys, "--add", "guest").returncode == 0

    def admitted():
        try:
            return guest.health().ready
        except Forbidden:
            return False

    with Client(locked.address, key=keys / "guest.key") as guest:
        assert not admitted()
        locked.process.send_signal(signal.SIGHUP)
        until(admitted)
        (keys / "server.key").write_text(before)
        locked.process.send_signal(signal.SIGHUP)
        until(lambda: not admitted())


def test_a_key_that_takes_anothers_routing_id_gets_none_of_its_replies(locked, keys, stage):
    with dealer(locked.address, routing_id=b"mine", **curve(keys / "client.key")) as owner:
        owner.send_multipart(request("private", fields=stage.task()))
        until(stage.pids)
        with dealer(locked.address, routing_id=b"mine", **curve(keys / "worker.key")) as other:
            other.send_multipart([*request("c", "cancel")[:2], msgpack.packb({"id": "private"})])
            assert receive(other) == ("c", "ok", 0)
            stage.open()
            until(lambda: locked.status()["running"] == 0)
            other.send_multipart(request("h", "health"))
            assert receive(other)[0] == "h"


async def test_model_urls_are_restricted_and_no_key_is_shown(locked, keys, endpoint):
    async with AsyncClient(locked.address, key=keys) as client:
        with ScriptedEndpoint() as elsewhere, pytest.raises(Forbidden, match="allowed_urls"):
            await client.run_rollout({"then": "chat"}, model=Model("m", elsewhere.url))
        assert elsewhere.requests == []
        model = Model("m", endpoint.url, api_key="sk-very-secret")
        trace = await client.run_rollout({"then": "chat"}, model=model)
    assert trace.error.code == "model_key"
    shown = repr(trace) + repr(model) + locked.log() + json.dumps(locked.status())
    assert "sk-very-secret" not in shown
    assert tomllib.loads((keys / "server.key").read_text())["secret_key"] not in shown


def test_an_allow_list_admits_only_its_addresses():
    port = free_port()
    with Daemon(PUPPET, "--allow", "127.0.0.2", address=f"tcp://127.0.0.1:{port}", wait=False) as daemon:
        with dealer(f"tcp://127.0.0.2:0;127.0.0.1:{port}") as listed:
            listed.send_multipart(request("h", "health"))
            assert receive(listed)[1] == "ok"
            listed.send_multipart(request("d", "drain"))
            assert receive(listed)[2]["code"] == "forbidden"
        with Client(daemon.address) as unlisted, pytest.raises(Forbidden, match="--allow"):
            unlisted.health(timeout=60)


def test_local_sockets_are_private(daemon):
    for address in (daemon.address, daemon.status()["control"]):
        assert stat.S_IMODE(os.stat(address.removeprefix("ipc://")).st_mode) == 0o600
