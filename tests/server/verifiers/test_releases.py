"""The real verifiers releases, as clients of the daemon and as hosts inside it."""

import json
import os
import signal
import site
import subprocess
from pathlib import Path

import pytest

from rolloutd.clients import BadRequest, Client, Model, load_traces
from tests.daemon import rolloutd, until
from tests.endpoint import ScriptedEndpoint
from tests.inference.engines import mask_of, routing_of
from tests.server.verifiers.dealer import dealer
from tests.server.verifiers.rig import NEWEST, PATIENCE, RELEASES, STOCK, VARIABLES, StockError, full_rig, python_of
from tests.shared_data import shared

pytestmark = [pytest.mark.rig, pytest.mark.timeout(600), pytest.mark.xdist_group("verifiers")]

PAIRINGS = [f"{family}-{release}" for release in RELEASES for family in ("stock", "native")]
TASKSETS = [f"stock-{release}" for release in RELEASES]
REWARDS = {"stock": 1.0, "native": 1.25, "classic": 1.0, "tools": 0.5}
SAMPLING = {"temperature": 0.5, "max_tokens": 200, "extra_body": {"cache_salt": "7"}}


def slow(*envs):
    return [pytest.param(env, marks=pytest.mark.slow) for env in envs]


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    chosen = [item for item in request.session.items if item.path == request.path]
    with full_rig(tmp_path_factory.mktemp("verifiers"), any(item.get_closest_marker("slow") for item in chosen)) as rig:
        yield rig


def check_outcome(env, result):
    family = env.split("-")[0]
    [trace] = result["traces"]
    assert (result["ok"], trace["record"]["errors"], trace["failed"]) == (True, [], False)
    assert (trace["reward"], trace["turns"]) == (REWARDS[family], 1 if family == "stock" else 2)
    assert result.get("same_task", env.endswith("0.2.0"))  # prime-rl raises unless the key and the hash are its own.
    return trace


@pytest.mark.parametrize("env", [*PAIRINGS, "classic-0.2.0", "tools-0.4.0", *slow("classic-0.3.1")])
def test_eval_client_gets_a_scored_trace(rig, env):
    trace = check_outcome(env, rig.run(env, f"eval {env}", sampling={"temperature": 0.5}))
    body, headers = rig.model.calls(f"eval {env}")[0]
    assert (body["temperature"], headers["authorization"]) == (0.5, f"Bearer {VARIABLES['LISTED_KEY']}")
    assert trace["record"]["nodes"][-1]["message"]["content"] in ("Repeat: birch", "It is 41.")


@pytest.mark.parametrize("env", [*PAIRINGS, *slow("classic-0.2.0", "classic-0.3.1", "tools-0.4.0")])
def test_train_client_gets_exactly_the_engines_tokens(rig, env):
    model = f"train {env}"
    trace = check_outcome(env, rig.run(env, model, "train", sampling=SAMPLING))
    assert trace["samples"] == [rig.model.expected_sample(model)]
    assert all(len(node["logprobs"]) == sum(node["mask"]) for node in trace["record"]["nodes"])
    assert trace["output_tokens"] == sum(trace["samples"][0]["mask"])
    for body, headers in rig.model.calls(model):
        settings = body | body["sampling_params"]  # Before 0.4, verifiers itself leaves the salt among the latter.
        assert (settings["cache_salt"], settings["temperature"]) == ("7", 0.5)
        assert "x-ambient" not in headers


@pytest.mark.parametrize(
    ("client", "env"),
    [(NEWEST, f"stock-{NEWEST}"), ("0.4.0", f"stock-{NEWEST}"), (NEWEST, "stock-0.4.0"), (NEWEST, "native-0.4.0")],
)
def test_the_pre_release_and_0_4_0_read_each_others_tokens(rig, client, env):
    model, family = f"{client} on {env}", env.split("-")[0]
    taskset = {"id": STOCK[client]} if family == "stock" else {"id": "rolloutd-taskset", "address": rig.address(env)}
    request = {"client": rig.client("train"), "model": model, "task": 1, "taskset": taskset, "sampling": SAMPLING}
    trace = check_outcome(env, rig.peers[client].call("run", address=rig.address(env), **request))
    assert trace["samples"] == [rig.model.expected_sample(model)]


@pytest.mark.parametrize(("client", "release"), [*zip(RELEASES, RELEASES, strict=True), (NEWEST, "0.4.0")])
def test_train_client_gets_routing_and_masks(rig, client, release):
    env, model = f"native-{release}", f"moe {client}"
    taskset = {"id": "rolloutd-taskset", "address": rig.address(env)}
    request = {"address": rig.address(env), "client": rig.client("train"), "model": model, "task": 1}
    trace = check_outcome(env, rig.peers[client].call("run", taskset=taskset, **request))
    [sample], [arrays] = trace["samples"], trace["arrays"]
    assert arrays["routing"][:-1] == routing_of(sample["ids"][:-1]).tolist()
    masks = [mask_of(token) * sampled for token, sampled in zip(sample["ids"], sample["mask"], strict=True)]
    expected = [[token for mask in masks for token in mask], list(map(len, masks))]
    assert arrays["masks"] == (None if release == "0.2.0" else expected)


@pytest.mark.parametrize("kind", ["eval", "train"])
@pytest.mark.parametrize("release", RELEASES[1:])
def test_each_native_player_is_a_stock_trace_with_its_own_reward(rig, release, kind):
    result = rig.run(f"game-{release}", f"players {release} {kind}", kind, task=0)
    assert result["ok"] and result["same_task"]
    seen = [(trace["record"]["agent"]["name"], trace["reward"], trace["turns"]) for trace in result["traces"]]
    assert seen == [("first", 1, 2), ("second", -1, 1)]
    for trace, said in zip(result["traces"], ("first: openfirst: close", "second: answer"), strict=True):
        assert "".join(node["message"]["content"] for node in trace["record"]["nodes"] if node["sampled"]) == said
        trained = [i for each in trace["samples"] for i, bit in zip(each["ids"], each["mask"], strict=True) if bit]
        assert rig.model.tokenizer.decode(trained) == (said if kind == "train" else "")


def test_players_with_different_rewards_are_an_error_for_0_2(rig):
    [trace] = rig.run("game-0.2.0", "players", task=0)["traces"]
    assert (trace["failed"], trace["record"]["rewards"]) == (True, {})
    assert "verifiers 0.3 or later" in trace["record"]["errors"][0]["message"]


@pytest.mark.parametrize("tokens", [False, True])
def test_each_hosted_player_is_a_chat_with_its_own_reward(rig, tokens):
    options = {"tokens": True, "tokenizer": rig.tokenizer, "engine": "vllm-native"} if tokens else {}
    with Client(rig.address("duel-0.4.0")) as client:
        trace = client.run_rollout(1, model=Model("moe duel", rig.model.url, **options))
    said = {name: trace.conversations()[chat.conversation][-1]["content"] for name, chat in trace.chats.items()}
    assert said == {"first": "first: open", "second": "second: answer"}
    assert (trace.reward, [chat.reward for chat in trace.chats.values()]) == (0, [1, -1])
    rows = trace.sequences()
    assert [(row.chat, row.reward) for row in rows] == ([("first", 1), ("second", -1)] if tokens else [])
    for row in rows:
        [(start, end, reward)] = row.spans
        assert (rig.model.tokenizer.decode(row.token_ids[start:end]), reward) == (said[row.chat], row.reward)
        assert row.arrays["routed_experts"][:-1].tolist() == routing_of(row.token_ids[:-1]).tolist()


@pytest.mark.parametrize("env", [*PAIRINGS, "classic-0.2.0"])
def test_a_stock_clients_rollout_is_recorded_as_a_native_trace(rig, env):
    version = 100 + list(rig.envs).index(env)
    result = rig.run(env, f"recorded {env}", sampling={"extra_body": {"cache_salt": str(version)}})
    folder = rig.daemon.status()["recording"]["folder"]
    [trace] = until(lambda: [trace for trace in load_traces(folder) if trace.policy_version == version])
    assert (trace.env, trace.reward, trace.error) == (env, check_outcome(env, result)["reward"], None)
    assert trace.completion == trace.messages[-1]["content"] in ("Repeat: birch", "It is 41.")
    assert trace.task["prompt"] and trace.timings.started and trace.usage.output_tokens
    assert not any("0123456789" in file.read_text() for file in Path(folder).iterdir())


def without_ids_and_times(value):
    if isinstance(value, list):
        return [without_ids_and_times(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = {"start", "end", "duration", "timestamp"}
    if value.keys() & {"nodes", "env", "borrowed"} or value.get("type") == "subprocess":
        varying.add("id")
    return {key: None if key in varying else without_ids_and_times(item) for key, item in value.items()}


@pytest.mark.parametrize("env", [*TASKSETS, *slow("classic-0.2.0")])
def test_replies_equal_the_stock_servers(rig, env):
    family, release = env.split("-")
    address = f"tcp://127.0.0.1:{5200 + list(rig.envs).index(env)}"
    source = {"classic": "classic_sums"} if family == "classic" else {"config": {"taskset": {"id": STOCK[release]}}}
    rig.peers[release].call("serve", address=address, **source)

    def outcome(**request):
        try:
            return rig.run(env, **request)
        except StockError as error:  # A classic environment raises at a rejected key.
            return {"ok": False, "raised": str(error)}

    cases = [{"kind": "eval"}, {"kind": "train"}, {"model": "reject", "client": {"api_key_var": "UNSET"}}]
    if release == "0.2.0":
        cases.append({"n": 2})
    if release == "0.4.0":
        cases.append({"client": {"headers": {"A": "b"}, "headers_from_env": {"X-Team": "LISTED_TEAM"}}})
    for case in cases:
        request = {"model": "same", "sampling": SAMPLING} | case
        theirs, ours = outcome(address=address, **request), outcome(**request)
        assert theirs["ok"] == (request["model"] == "same")
        assert without_ids_and_times(ours) == without_ids_and_times(theirs)


@pytest.mark.parametrize("env", ["stock-0.2.0", "native-0.2.0", "classic-0.2.0"])
def test_info_and_groups(rig, env):
    info = rig.peers["0.2.0"].call("info", address=rig.address(env))
    assert info["num_tasks"] == {"stock": 8, "native": 4, "classic": 5}[env.split("-")[0]]
    groups = [rig.start(env, "group", n=3) for _ in range(4)]  # Enough to reach each worker of `classic`.
    traces = [trace for group in groups for trace in group.result(PATIENCE)["traces"]]
    assert [trace["reward"] for trace in traces] == [REWARDS[env.split("-")[0]]] * 12
    assert len({trace["record"]["id"] for trace in traces}) == 12
    with pytest.raises(StockError, match="task 99"):
        rig.run(env, "group", task=99)


@pytest.mark.parametrize("env", [env for env in PAIRINGS if not env.endswith("0.2.0")])
def test_cancel_stops_the_model_call(rig, env):
    model, disconnects = f"hold cancel {env}", rig.model.disconnects
    run = rig.start(env, model)
    until(lambda: model in rig.model.held)
    rig.peers[env.split("-")[1]].call("cancel", target=run.id)
    until(lambda: rig.model.disconnects > disconnects and rig.daemon.status()["running"] == 0)
    check_outcome(env, rig.run(env, model))


@pytest.mark.parametrize("env", PAIRINGS)
def test_a_model_error_is_a_failed_trace_without_the_key(rig, env):
    result = rig.run(env, "reject")
    [trace] = result["traces"]
    assert (result["ok"], trace["failed"], trace["record"]["rewards"]) == (False, True, {})
    assert "is not a valid key" in trace["record"]["errors"][0]["message"]
    assert VARIABLES["LISTED_KEY"] not in json.dumps(result) + rig.daemon.log()
    assert result.get("same_task", env.endswith("0.2.0"))


@pytest.mark.parametrize("env", [*PAIRINGS, "classic-0.2.0"])
def test_a_request_gets_only_listed_variables_at_listed_urls(rig, env):
    client = {"api_key_var": "PRIVATE"}
    if env.endswith("0.4.0"):
        client["headers_from_env"] = {"X-Private": "PRIVATE", "X-Team": "LISTED_TEAM"}
    result = rig.run(env, f"private {env}", client=client)
    _, headers = rig.model.calls(f"private {env}")[0]
    assert VARIABLES["PRIVATE"] not in str(headers)
    assert headers.get("X-Team") == (VARIABLES["LISTED_TEAM"] if env.endswith("0.4.0") else None)
    assert not any(value in json.dumps(result) for value in VARIABLES.values())
    assert len([line for line in rig.daemon.log().splitlines() if "[secrets]" in line and "PRIVATE" in line]) == 1
    with pytest.raises(StockError, match="allowed_urls"):
        rig.run(env, "elsewhere", client={"base_url": rig.model.url.replace("127.0.0.1", "localhost")})


def test_a_task_cannot_name_the_daemons_files(rig, tmp_path):
    with pytest.raises(StockError, match=r"Forbidden.*`skills`"):
        rig.run("stock-0.4.0", "skills", changes={"skills": [str(tmp_path)]})
    image = {"type": "image_url", "image_url": {"url": (tmp_path / "photo.png").as_uri()}}
    with pytest.raises(StockError, match=r"Forbidden.*`prompt`"):
        rig.run("stock-0.3.1", "image", "train", changes={"prompt": [{"role": "user", "content": [image]}]})
    assert rig.run("stock-0.4.0", "unlisted", changes={"prompt": "A birch of the trainer's own"})["ok"]


def test_a_request_cannot_bring_a_renderers_code(rig, tmp_path):
    code = tmp_path / "renderer.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    client = rig.client("train", renderer={"name": "custom", "import_path": f"{code}:Renderer"})
    with dealer(rig.address("stock-0.4.0")) as stock:  # The stock client would itself import the file.
        reply = stock.ask(b"run", {"task_data": {"word": "a"}, "client": client, "model": "m", "sampling": {}})
    assert "custom renderer" in reply["error"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("release", "env"), [("0.2.0", "native-0.4.0"), ("0.3.1", "native-0.4.0"), ("0.4.0", "stock-0.3.1")]
)
def test_a_client_of_another_dialect_is_told_the_flag(rig, release, env):
    with pytest.raises(StockError, match=f"Use --dialect verifiers-{release[:3]}$"):
        rig.run(f"stock-{release}", "lost", address=rig.address(env))
    assert f"Use --dialect verifiers-{release[:3]}" in rig.daemon.log()


@pytest.mark.parametrize("env", [*TASKSETS, "classic-0.2.0", *slow("classic-0.3.1", "tools-0.4.0")])
def test_native_client_gets_native_traces_with_tokens(rig, env):
    name, family = f"native {env}", env.split("-")[0]
    tokens = {"tokens": True, "tokenizer": rig.tokenizer, "renderer": "qwen3", "engine": "vllm-native"}
    with Client(rig.address(env)) as client:
        plain = client.run_rollout(1, model=Model(f"plain {name}", rig.model.url, "request-key"), tags=("t",))
        trace = client.run_rollout(1, model=Model(name, rig.model.url, "request-key", **tokens), policy_version=3)
    for each in (plain, trace):
        assert (each.error, each.reward, each.task_idx, each.env) == (None, REWARDS[family], 1, env)
        assert (
            each.completion == each.messages[-1]["content"] == ("Repeat: birch" if family == "stock" else "It is 41.")
        )
        roles = ["user", "assistant"] + ([] if family == "stock" else ["tool", "assistant"])
        assert [message["role"] for message in each.messages] == roles
    assert (plain.tags, plain.sequences()) == (("t",), [])
    [row] = trace.sequences()
    assert {"ids": row.token_ids, "mask": row.mask, "logprobs": row.logprobs} == rig.model.expected_sample(name)
    calls = rig.model.calls(name) + rig.model.calls(f"plain {name}")
    assert calls[0][0]["cache_salt"] == "3"
    assert {sent["authorization"] for _, sent in calls} == {"Bearer request-key"}


@pytest.mark.parametrize("env", ["stock-0.4.0", "classic-0.2.0"])
def test_each_member_of_a_native_clients_group_gets_its_own_seed(rig, env):
    with Client(rig.address(env)) as client:
        client.run_group(1, n=3, model=Model(f"seeds {env}", rig.model.url, "request-key"), sampling={"seed": 7})
    seeds = {body["seed"] for body, _ in rig.model.calls(f"seeds {env}")}
    assert len(seeds) == 3 and 7 in seeds


@pytest.mark.parametrize("env", ["stock-0.2.0", "stock-0.4.0", "classic-0.2.0", *slow("classic-0.3.1")])
@pytest.mark.parametrize("tokens", [False, True])
def test_native_client_gets_failures_as_errors(rig, env, tokens):
    with Client(rig.address(env)) as client:
        rejected = client.run_rollout(0, model=Model("reject", rig.model.url, "request-key", tokens=tokens))
        late = client.run_rollout(0, model=Model(f"hold {env} {tokens}", rig.model.url, tokens=tokens), timeout=1)
    assert (rejected.reward, rejected.error.phase, rejected.error.code) == (None, "model", "model_key")
    assert "request-key" not in repr(rejected) + rig.daemon.log()
    assert (late.reward, late.error.code) == (None, "deadline")


def test_native_client_can_generate_for_a_stock_environment(rig):
    def generate(prompts, sampling):
        ids = rig.model.tokenizer.encode("amber<|im_end|>").ids
        return [(ids, [-0.5] * len(ids))] * len(prompts)

    with Client(rig.address("stock-0.4.0")) as client:
        traces = client.run_group(0, 2, model=Model("own", tokenizer=rig.tokenizer, generate=generate))
    assert [(trace.reward, sum(trace.sequences()[0].logprobs)) for trace in traces] == [(1.0, -3.0)] * 2


@pytest.mark.parametrize("env", ["classic-0.2.0", *slow("classic-0.3.1")])
@pytest.mark.parametrize(("task", "cause"), [(3, "this task has no answer"), (4, "is nan")])
def test_a_classic_reward_that_raises_or_is_nan_fails_a_stock_trace(rig, env, task, cause):
    [trace] = rig.run(env, "unscorable", task=task)["traces"]
    assert (trace["failed"], trace["record"]["rewards"]) == (True, {})
    assert cause in trace["record"]["errors"][0]["message"]


@pytest.mark.slow
def test_a_tasksets_reward_of_nan_fails_the_episode(rig):
    with pytest.raises(StockError, match="reward `correct` is nan"):
        rig.run("tools-0.4.0", "nan", changes={"answer": "nan"})


def test_a_classic_reward_that_raises_is_not_a_zero(rig):
    with Client(rig.address("classic-0.2.0")) as client:
        model = Model("fields", rig.model.url)
        good = client.run_rollout({"prompt": "What is 2 + 3?", "answer": "5"}, model=model)
        bad = client.run_rollout({"prompt": "What is 2 + 3?", "answer": "unscorable"}, model=model)
        with pytest.raises(BadRequest, match="prompt"):
            client.run_rollout({"answer": "5"}, model=model)
    assert good.reward == 1.0
    assert (bad.reward, bad.error.phase) == (None, "scoring")
    assert "this task has no answer" in bad.error.cause


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [False, True])
def test_an_untrained_agent_becomes_a_branch(rig, tokens):
    options = {"tokens": True, "tokenizer": rig.tokenizer, "engine": "vllm-native"} if tokens else {}
    with Client(rig.address("pair-0.4.0")) as client:
        trace = client.run_rollout(1, model=Model("pair", rig.model.url, **options))
    assert (trace.reward, trace.completion) == (1.0, "Repeat: birch")
    assert [agent["reward"] for agent in trace.info["agents"]] == [1.0, 0.0]
    assert [(turn.conversation, turn.trained) for turn in trace.turns] == [(1, False), (0, True)]
    assert trace.conversations()[1][-1]["content"] == "Say nothing of it."
    assert len(trace.sequences()) == tokens


@pytest.mark.slow
@pytest.mark.parametrize(("family", "taskset"), [("stock", "stock_env_040"), ("native", "rolloutd-taskset")])
def test_the_shared_driver_passes(rig, tmp_path, family, taskset):
    address, driver = rig.address(f"{family}-0.4.0"), shared("stock-peers/stock_client.py")
    # As if rolloutd were installed beside the trainer.
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    variables = {"ROLLOUTD_CONNECT": address, "PYTHONPATH": f"{tmp_path}:{rig.variables['PYTHONPATH']}"}
    command = [python_of("0.4.0"), driver, address, rig.model.url, "20", "--taskset", taskset]
    done = subprocess.run(command, env=os.environ | rig.variables | variables, capture_output=True, text=True)
    assert json.loads(done.stdout)["rewards"] == [REWARDS[family]] * 20


def evaluate(rig, folder, env, release, *flags):
    done = rolloutd(
        "eval",
        f"verifiers:{env}",
        "--python",
        python_of(release),
        *flags,
        "-o",
        folder,
        env=rig.variables,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_the_harness_called_null_can_be_named_by_a_flag(rig, tmp_path):
    flags = "--option", "agent.harness.id=null", "--option", "agent.runtime.type=subprocess", "-n", "1"
    with ScriptedEndpoint() as endpoint:
        evaluate(rig, tmp_path / "run", "tool_sums", "0.4.0", *flags, "--model", "m", "--base-url", endpoint.url)
    [tool] = endpoint.requests[0]["tools"]  # The default harness would add a shell.
    assert tool["function"]["name"].endswith("add")


@pytest.mark.parametrize("release", slow("0.1.12", "0.2.0", "0.3.1"))
def test_a_classic_single_turn_is_truncated_only_if_its_reply_was(rig, tmp_path, release):
    reasons = iter(["stop", "length"])
    with ScriptedEndpoint(lambda body: {"content": "41", "finish_reason": next(reasons)}) as endpoint:
        flags = "--model", "m", "--base-url", endpoint.url, "-r", "2"
        rows = evaluate(rig, tmp_path / "run", "classic-once", release, *flags)
    assert sorted((row["truncated"], row["turns"][0]["finish_reason"]) for row in rows) == [
        (False, "stop"),
        (True, "length"),
    ]


@pytest.mark.slow
def test_a_taskset_is_hosted_on_0_3_0(rig, tmp_path):
    rows = evaluate(rig, tmp_path / "run", "stock_env_040", "0.3.0", "--model", "toy", "--tokens", "-n", "2")
    assert [(row["reward"], bool(row["token_rows"])) for row in rows] == [(0, True)] * 2


@pytest.mark.slow
def test_a_release_that_is_too_old_is_told_the_oldest(rig):
    done = rolloutd(
        "eval", "verifiers:classic-once", "--python", python_of("0.1.7"), "--model", "toy", env=rig.variables
    )
    assert (done.returncode, "0.1.12 or later" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_eval_command_runs_a_stock_environment(rig, tmp_path):
    rows = evaluate(rig, tmp_path / "run", "stock_env_040", "0.4.0", "--model", "toy", "--tokens", "-n", "2")
    assert sorted(row["messages"][0]["content"] for row in rows) == ["Repeat: amber", "Repeat: birch"]
    assert all(row["reward"] == 0.0 and row["token_rows"] for row in rows)


def test_workers_are_forks_of_a_loaded_template(rig):
    for env in [*TASKSETS, "classic-0.2.0", "tools-0.4.0"]:
        pids = rig.workers(env)
        assert pids
        for pid in pids:
            template = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
            # Only a fork has its parent's addresses. A program that starts afresh is placed at random.
            stacks = [Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()[25] for each in (pid, template)]
            assert stacks[0] == stacks[1]


@pytest.mark.parametrize("env", PAIRINGS)  # Last, since a new worker has to load the tokenizer again.
def test_a_killed_worker_costs_the_client_nothing(rig, env):
    model, streams = f"hold kill {env}", env == "stock-0.4.0"
    run = rig.start(env, model, watch=model if streams else None)
    deltas = rig.peers["0.4.0"].deltas[model]
    until(lambda: model in rig.model.held and (deltas or not streams))
    [pid] = rig.workers(env)
    os.kill(pid, signal.SIGKILL)
    trace = check_outcome(env, run.result(PATIENCE))
    if streams:
        opened = [delta["trace"] for delta in deltas if "open" in delta]
        assert len(set(opened)) == 2
        assert (trace["record"]["id"], len(trace["record"]["nodes"])) == (opened[1], 2)
