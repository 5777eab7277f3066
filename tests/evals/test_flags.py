"""Eval as people type it."""

import pytest

from rolloutd.cli.eval_flags import check_model
from rolloutd.cli.main import parse_arguments
from rolloutd.evals.plan import PlannedModel, Shuffle, dump_plan, load_plan, setting_differences
from rolloutd.evals.run import client_model
from rolloutd.evals.summary import summarize
from rolloutd.protocol.errors import SetupError
from rolloutd.protocol.trace import NamedChat
from rolloutd.server.config_sources import load_config
from tests.evals.commands import refusal
from tests.evals.runs import failed, folder_of, good, plan_of, rows_of, summary_of

KEY = "hunter2hunter2hunter2"
ORDER = [64, 31, 130, 17, 109]  # Of 200 tasks, with seed 7. Stored runs depend on it.


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        (f"eval math --api-key {KEY}", "--api-key-var NAME"),
        (f"eval --api-key={KEY} math", "--api-key-var NAME"),
        (f"eval --api_key {KEY} math", "--api-key-var NAME"),
        (f"eval math --api-key --{KEY}", "--api-key-var NAME"),
        (f"check math -k{KEY}", "--api-key-var NAME"),
        (f"--api-key={KEY} eval math", "COMMAND"),
        (f"--api-key {KEY} eval math", "COMMAND"),
        (f"serve math --api-key {KEY}", "rolloutd serve --help"),
        (f"eval math --header Authorization:Bearer {KEY}", "quotes around"),
        (f"eval --header Authorization:Bearer {KEY}", "quotes around"),
        (f"eval math --header X-Key: {KEY}", "a name and a value"),
        (f"eval math --header X-Key:Token {KEY}", "Quote a value"),
        (f"eval math --header {KEY}", "a name and a value"),
        ("eval math --temprature 1", "Did you mean --temperature?"),
        ("eval math --max_tokens 9", "Did you mean --max-tokens?"),
        ("eval math --num-examples 9", "Did you mean --num-tasks?"),
        ("eval math --top-p 0.9", "--sampling"),
        ("eval math --seed 1", "--shuffle SEED"),
        ("eval --shuffle math", "Put ENV before"),
        ("eval math --temperature -1", "0 or more"),
    ],
)
def test_a_wrong_flag_names_the_right_one_and_no_value(typed, advice, capsys):
    with pytest.raises(SystemExit) as ended:
        parse_arguments(typed.split())
    said = capsys.readouterr().err
    assert ended.value.code == 2 and advice in said.splitlines()[-1] and "hunter2" not in said


def test_a_models_address_in_toml_is_sent_to_its_flag():
    with pytest.raises(SetupError, match=r"`base_url` in \[model\].*--base-url URL") as error:
        load_config(["arithmetic"], base={"model": {"base_url": "http://127.0.0.1:1/v1", "api_key": KEY}}, variables={})
    assert "--api-key-var" in str(error.value) and KEY not in str(error.value)


def test_sampling_flags_and_headers_reach_the_endpoint_and_no_file_keeps_a_header(connected):
    heard = []
    handle = connected.endpoint.handle
    connected.endpoint.handle = lambda request, body: (
        heard.append(request.headers.get("X-Team")) or handle(request, body)
    )
    reply, connected.endpoint.reply = connected.endpoint.reply, lambda body: refusal(400, f"bad team {KEY}")
    flags = "--temperature", "0", "--max-tokens", "7", "--sampling", '{"top_p": 0.5}'
    said = connected.eval("-n", "1", *flags, "--header", f"X-Team: {KEY}", status=1)
    assert KEY not in said + "".join(path.read_text() for path in connected.out.iterdir())
    assert "--header again for X-Team" in connected.resume(status=2)
    assert "temperature was 0.0, now 1.0" in connected.resume("--temperature", "1", "-H", "X-Team=b", status=2)
    connected.endpoint.reply = reply
    connected.resume("--temperature", "0", "-H", "X-Team=b")
    assert (heard[0], heard[-1]) == (KEY, "b")
    sent = [[body[name] for name in ("temperature", "max_tokens", "top_p")] for body in connected.endpoint.requests]
    assert sent == [[0, 7, 0.5]] * 2
    clash = "--max-tokens", "5", "--sampling", '{"max_tokens": 6}'
    assert "Give it once" in connected.resume(*clash, status=2)


def test_a_renderer_is_sent_stored_and_fixed():
    plan = plan_of(model=PlannedModel("m", "http://127.0.0.1:1/v1", tokens=True, renderer="qwen3"))
    assert client_model(load_plan(dump_plan(plan), "config.toml").model, None)._spec.renderer == "qwen3"
    other = plan_of(model=PlannedModel("m", "http://127.0.0.1:1/v1", tokens=True))
    assert setting_differences(plan, other) == ['model renderer was "qwen3", now unset']


def test_the_toy_model_has_no_tokenizer_for_a_renderer():
    with pytest.raises(SetupError, match="Give --tokenizer too"):
        check_model(PlannedModel("toy", tokens=True, renderer="qwen3"))


def test_a_shuffle_is_a_permutation_that_stored_runs_can_rely_on():
    def order(count, seed=7):
        plan = plan_of(count, shuffle=Shuffle(seed, 200))
        return [plan.task_at(place) for place in range(count)]

    assert sorted(order(200)) == list(range(200))
    assert order(200)[:5] == order(5) == ORDER != order(5, seed=8)


def test_a_shuffled_run_resumes_grows_and_rescores(connected):
    connected.eval("-n", "3", "--shuffle", "7")
    assert connected.asked() == sorted(ORDER[:3])
    assert "shuffle seed was 7, now 8" in connected.resume("--shuffle", "8", status=2)
    connected.resume("-n", "5")
    assert connected.asked() == sorted(ORDER[3:])
    connected.run("rescore", "out", "-o", "again")
    for folder in (connected.out, connected.path / "again"):
        assert {row["task_idx"]: row["reward"] for row in rows_of(folder)} == {task: 1 - task % 2 for task in ORDER}
        assert summary_of(folder)["missing"] == 0


def test_several_environments_end_with_one_table_and_resume_together(connected):
    said = connected.eval("--env", "Nothing", "--env", "Contest", "-n", "2", "-r", "2", status=2)
    table = [line.split() for line in said.partition("ENV  ")[2].splitlines()[1:]]
    assert table[0] == ["Quiz", "2", "4", "0", "0.500", "0.500", "0.500", "0.0%"]
    assert table[1][8:10] == ["not", "run:"] and table[2][:5] == ["Contest", "2", "4", "0", "2.500"]
    connected.asked()
    assert "MEAN REWARD" in connected.resume("-n", "3")
    assert connected.asked() == [2] * 4
    assert [summary_of(connected.out / name)["scored"] for name in ("Quiz", "Contest")] == [6, 6]
    for command in (["view"], ["export", "-o", "all.jsonl"], ["compare", connected.out], ["rescore"]):
        assert f"such as {connected.out / 'Contest'}" in connected.run(*command, connected.out, status=2)


@pytest.mark.rig
def test_several_environments_each_get_a_daemon(project):
    assert "two environments are named guess" in project.run("eval", "guess", "guess", "--model", "toy", status=2)
    said = project.run("eval", "arithmetic", "second=guess", "--model", "toy", "-n", "2", "-o", "out")
    assert [line.split()[:3] for line in said.splitlines()[-2:]] == [["arithmetic", "2", "2"], ["second", "2", "2"]]
    assert summary_of(project.out / "second")["env"] == "second"


def test_the_summary_has_each_chats_mean_and_how_often_a_reward_applied(tmp_path, capsys):
    from rolloutd.cli.eval_report import print_summary

    def game(task, white, black, **rewards):
        chats = {"white": NamedChat(reward=white), "black": NamedChat(reward=black), "judge": NamedChat(False)}
        return good(task, 0, 0.0, chats=chats, rewards=rewards)

    plan = plan_of(3, 1)
    lines = [game(0, 1.0, -1.0, won=0.0, legal=1.0), game(1, 0.0, 0.0, won=0.0), failed(2, 0)]
    summary = summarize(folder_of(tmp_path, plan, lines), plan)
    assert (summary.chats, summary.reward_counts) == ({"white": 0.5, "black": -0.5}, {"won": 2, "legal": 1})
    print_summary(summary)
    said = " ".join(capsys.readouterr().out.split())
    assert (
        "reward won 0.000 reward legal 1.000 (in the 1 that it applied to) chat white 0.500 chat black -0.500" in said
    )
