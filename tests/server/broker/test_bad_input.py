import msgpack
import pytest

from rolloutd.clients import BadRequest, Model
from tests.daemon import until
from tests.endpoint import ScriptedEndpoint
from tests.server.stage import TOY, dealer, receive, request


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def with_payload(payload):
    return [*request("r", task=0)[:2], payload if isinstance(payload, bytes) else msgpack.packb(payload)]


BAD = {
    "one frame": ([b"rolloutd/1"], "", "3 frames"),
    "two frames": (request("r")[:2], "r", "not 2"),
    "four frames": ([*request("r"), b""], "r", "not 4"),
    "no signature": ([b"", b"hello"], "", "opens with"),
    "unknown version": ([b"rolloutd/9", *request("r")[1:]], "r", "rolloutd/9"),
    "header is not msgpack": ([b"rolloutd/1", b"\xc1", b""], "", "bad header"),
    "header is a list": ([b"rolloutd/1", b"\x90", b""], "", "bad header"),
    "header is huge": (request("r", padding="x" * 9000), "", "8,192"),
    "id is not UTF-8": ([b"rolloutd/1", b"\x82\xa2id\xa1\xff\xa6method\xa6health", b""], "", "bad header"),
    "unknown method": (request("r", "dance"), "r", "run_rollout"),
    "unknown env": (request("r", task=0, env="nope"), "r", "one of: puppet"),
    "n is text": (request("r", "run_group", task=0, n="8"), "r", "$.n"),
    "n is 0": (request("r", "run_group", task=0, n=0), "r", ">= 1"),
    "n is 10**9": (request("r", "run_group", task=0, n=10**9), "r", "<= 4096"),
    "timeout is NaN": (request("r", task=0, timeout=float("nan")), "r", "$.timeout"),
    "index is too high": (request("r", task=3), "r", "has 3 tasks"),
    "index is negative": (request("r", task=-1), "r", "$.task"),
    "no task": (request("r"), "r", "index"),
    "wrong field": (request("r", fields={"size": "large"}), "r", "size"),
    "payload is not msgpack": (with_payload(b"\xc1"), "r", "bad payload"),
    "payload has a wrong type": (with_payload({"model": "toy"}), "r", "$.model"),
    "payload is nested": (with_payload({"model": {"name": "toy"}, "sampling": {"a": nested(70)}}), "r", "64 levels"),
    "payload is nested without end": (with_payload(b"\x81\xa1x" + b"\x91" * 10**6), "r", "nested"),
    "cancel is malformed": ([*request("r", "cancel")[:2], b"\x01"], "r", "bad payload"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_a_typed_refusal_and_affects_nothing_else(daemon, name):
    frames, request_id, words = BAD[name]
    with dealer(daemon.address) as socket:
        socket.send_multipart(frames)
        answered, kind, refusal = receive(socket)
        assert (answered, kind, refusal["code"]) == (request_id, "refused", "bad_request")
        assert words in refusal["message"]
        socket.send_multipart(request("next", task=0, field_from_the_future=1))
        assert receive(socket)[2][0]["reward"] == 1.0
    assert daemon.status()["envs"][0]["restarts"] == 0


async def test_a_request_past_64_mib_is_refused_by_broker_and_client(daemon, client):
    with dealer(daemon.address) as socket:
        socket.send_multipart(with_payload(bytes(64 * 2**20 + 1)))
        assert "64 MiB" in receive(socket)[2]["message"]
    with pytest.raises(BadRequest, match="64 MiB"):
        await client.run_rollout({"prompt": "x" * 64 * 2**20}, model=TOY)


def test_a_flood_of_bad_input_makes_few_log_lines(daemon):
    before = daemon.log().count("\n")
    with dealer(daemon.address) as socket:
        for _ in range(500):
            socket.send_multipart(request("r", "dance"))
        assert [receive(socket)[1] for _ in range(500)] == ["refused"] * 500
    assert daemon.log().count("\n") - before < 20


def test_an_id_belongs_to_its_client_and_to_its_content(daemon, stage):
    with dealer(daemon.address) as first, dealer(daemon.address) as second:
        for socket in (first, first, second):
            socket.send_multipart(request("same", fields=stage.task()))
        first.send_multipart(request("same", fields=stage.task(prompt="different")))
        assert "in use for a different request" in receive(first)[2]["message"]
        until(lambda: len(stage.pids()) == 2)
        second.send_multipart([*request("c", "cancel")[:2], msgpack.packb({"id": "same"})])
        assert [receive(second), receive(second)] == [("same", "cancelled", None), ("c", "ok", 1)]
        stage.open()
        assert receive(first)[:2] == ("same", "ok")
    assert len(stage.pids()) == 2


async def test_odd_text_and_numbers_pass_through(client):
    text = "lone \ud800, nul \0 " + "é" * 3_000_000
    with ScriptedEndpoint() as endpoint:
        trace = await client.run_rollout({"then": "chat", "prompt": text}, model=Model("m", endpoint.url))
    assert trace.completion == text
    info = (await client.run_rollout({"then": "odd values"}, model=TOY)).info
    assert (info["big"], info["scalar"]) == (2**100, 0.5)


async def test_a_value_that_cannot_be_encoded_fails_only_its_rollout(client):
    first, *others = await client.run_group({"then": "one unencodable"}, 3, model=TOY)
    assert (first.reward, first.error.phase) == (None, "encoding")
    assert [trace.reward for trace in others] == [1.0, 1.0]
