"""Fuzzes every decoder that a client's bytes reach. With atheris: python -m tests.protocol.fuzz -runs=100000"""

import sys

import msgpack


def decode_everything(data):
    """Counts refusals; any other exception is a finding. Frames are split at 0xC1, which msgpack never uses."""
    from rolloutd.protocol import Refused
    from rolloutd.protocol.frames import SIGNATURE, check_nesting, parse_payload
    from rolloutd.protocol.messages import CancelRequest, RunRequest, TasksRequest
    from rolloutd.server.dialect import NATIVE
    from rolloutd.server.verifiers.dialects import DIALECTS

    frames, refusals = data.split(b"\xc1"), 0
    for dialect in (NATIVE, *DIALECTS.values()):
        try:
            header, _ = dialect.parse([SIGNATURE, *frames] if dialect is NATIVE else frames)
            dialect.cancelled(header)
        except Refused as refusal:
            dialect.refusal(getattr(refusal, "request_id", ""), refusal)
            refusals += 1
    for kind in (RunRequest, CancelRequest, TasksRequest):
        try:
            payload = parse_payload(frames[-1], kind)
            check_nesting(getattr(payload, "task", None), "task")
        except Refused:
            refusals += 1
    return refusals


def seeds():
    header = {"id": "r", "method": "run_group", "n": 2, "task": 0, "timeout": 1.5, "tags": ["a"], "policy_version": 1}
    payload = {"model": {"name": "\ud800"}, "task": {"a": [msgpack.ExtType(1, b"\1" * 9)]}, "traces": [{"turns": []}]}
    stock = {"task_idx": 0, "n": 2, "request_id": "r", "task_data": {}, "client": {"timeout": {}}}
    header, payload, stock = (msgpack.packb(each, unicode_errors="surrogatepass") for each in (header, payload, stock))
    methods = (b"run", b"run_group", b"run_rollout", b"cancel", b"health")
    return [header + b"\xc1" + payload, *(b"\xc1".join([b"id", method, stock]) for method in methods)]


if __name__ == "__main__":
    import tempfile
    from pathlib import Path

    import atheris

    from rolloutd.server.observe.logs import configure_logs

    configure_logs("error")
    decode_everything(b"")
    atheris.instrument_all()
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], decode_everything)
        atheris.Fuzz()
