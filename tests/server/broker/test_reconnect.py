import asyncio

import msgpack
import pytest

from rolloutd.clients import AsyncClient, Forbidden
from rolloutd.server.access.keys import make_keys
from rolloutd.server.access.zap import Role
from tests.daemon import Daemon, eventually, free_port
from tests.inference.conftest import tokenizers
from tests.inference.families import encode
from tests.server.stage import PUPPET, dealer, receive, request

__all__ = ["tokenizers"]


def test_a_model_call_that_was_lost_with_a_connection_comes_again(tokenizers):
    tokenizer = tokenizers["chatml"]
    model = {"name": tokenizer.name_or_path, "tokens": True, "callback": True}
    payload = msgpack.packb({"model": model, "task": {"then": "chat"}})
    with Daemon(PUPPET, "--workers", "1") as daemon, dealer(daemon.address, routing_id=b"trainer") as first:
        first.send_multipart([*request("r")[:2], payload])
        lost = receive(first)
        assert lost[:2] == ("r", "generate")
        with dealer(daemon.address, routing_id=b"trainer") as second:
            second.send_multipart([*request("r", resent=1)[:2], payload])
            assert receive(second) == lost
            ids = encode(tokenizer, "hello", "<|im_end|>")
            packed = b"".join(each.to_bytes(4, "little") for each in ids)
            answer = {"call": lost[2]["call"], "token_ids": packed, "logprobs": bytes(len(packed))}
            second.send_multipart([*request("r", "generated")[:2], msgpack.packb(answer)])
            _, kind, [trace] = receive(second)
    assert (kind, trace["completion"], trace["attempts"]) == ("ok", "hello", 1)


async def test_a_tunnel_with_no_daemon_behind_it_is_not_a_wrong_key_and_new_keys_are(tmp_path):
    for folder in ("old", "new"):
        make_keys(tmp_path / folder, {"client": Role.CLIENT})
    port, calls = free_port(), []
    address = f"tcp://127.0.0.1:{port}"
    async with AsyncClient(address, key=tmp_path / "old") as client:
        async with await asyncio.start_server(lambda _, writer: calls.append(writer.close()), "127.0.0.1", port):
            waiting = asyncio.create_task(client.wait_ready(timeout=300))
            await eventually(lambda: len(calls) > 30 or waiting.done())
        with Daemon(PUPPET, "--keys", tmp_path / "old", address=address, wait=False):
            await waiting
        rekeyed = Daemon(PUPPET, "--keys", tmp_path / "new", address=address, wait=False)
        with rekeyed, pytest.raises(Forbidden, match="another daemon's"):
            await client.info(timeout=120)
