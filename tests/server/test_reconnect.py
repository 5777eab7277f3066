import msgpack

from tests.daemon import Daemon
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
