import json
import shutil

import pytest

from rolloutd.cli.main import parse_arguments
from rolloutd.evals.plan import PlannedEnv, PlannedModel, Shuffle
from rolloutd.protocol.errors import SetupError
from tests.evals.browser import count, find
from tests.evals.runs import failed, folder_of, good, plan_of, seats
from tests.evals.test_page import HOSTILE, chat
from tests.evals.test_resuming import FIXTURE


def compare(*arguments):
    args = parse_arguments(["compare", *map(str, arguments)])
    return args.run(args)


def run_of(path, rewards, **fields):
    """`rewards` has a list for each task, in which None is an error."""
    lines = [
        failed(task, number)
        if reward is None
        else good(task, number, reward, rewards={"exact": reward}, messages=chat(f"task {task}", f"{HOSTILE} {reward}"))
        for task, group in rewards.items()
        for number, reward in enumerate(group)
    ]
    plan = plan_of(max(rewards) + 1, max(map(len, rewards.values())), **fields)
    return folder_of(path, plan, lines[::-1]).path


@pytest.fixture
def runs(tmp_path):
    a = run_of(tmp_path / "a", {0: [0, 0], 1: [1, 0], 2: [1, 1], 3: [1, None], 4: [None, None]})
    later = {"model": PlannedModel("later \x1b[2J", "http://127.0.0.1:1/v1"), "sampling": {"temperature": 0.5}}
    b = run_of(tmp_path / "b", {0: [1, 1, 1], 1: [1, 1, 1], 2: [1, 1, 1], 3: [0.5, 1, 0.75], 4: [1], 5: [1]}, **later)
    return a, b


def test_the_difference_has_the_paired_standard_error(runs, capsys):
    compare(*runs, "--json")
    found = json.loads(capsys.readouterr().out)
    # The differences are 1, 0.5, 0 and -0.25. Their squared deviations add up to 0.921875.
    assert (found["tasks"], found["difference"]) == (4, 0.3125)
    assert found["standard_error"] == pytest.approx((0.921875 / 3 / 4) ** 0.5)
    assert [found[name] for name in ("rose", "fell", "unchanged")] == [2, 1, 1]
    assert [move["task_idx"] for move in found["moves"]] == [0, 1, 3]
    sides = [[found[side][name] for name in ("mean_reward", "errors", "unpaired")] for side in "ab"]
    assert sides == [[0.625, 3, 0], [0.9375, 0, 2]]

    compare(*runs)
    said = capsys.readouterr().out
    for part in ("+0.312 +/- 0.277", "may be chance", "task 3  1.000 -> 0.750", "temperature was unset, now 0.5"):
        assert part in said
    assert "\x1b" not in said and "<img" not in (runs[1] / "compare.html").read_text()


def test_a_zero_sum_game_is_compared_by_seat(tmp_path, capsys):
    for name, whites in {"a": [-1.0, 1.0], "b": [1.0, 1.0]}.items():
        folder_of(tmp_path / name, plan_of(2, 1), [good(i, 0, 0.0, chats=seats(x)) for i, x in enumerate(whites)])
    compare(tmp_path / "a", tmp_path / "b")
    assert "chat white 0.000 -> 1.000 chat black 0.000 -> -1.000" in " ".join(capsys.readouterr().out.split())


def test_runs_on_different_tasks_are_refused(runs, tmp_path):
    other = run_of(tmp_path / "other", {0: [1]}, env=PlannedEnv("sums", False, {"code": "c", "tasks": "other"}))
    with pytest.raises(SetupError, match="different tasks"):
        compare(runs[0], other)
    assert not (other / "compare.html").exists()
    assert compare(runs[0], other, "--allow-changed-tasks") == 0
    plan = plan_of(1, 1, shuffle=Shuffle(0, 1000))
    with pytest.raises(SetupError, match="no task has a score in both"):
        compare(runs[0], folder_of(tmp_path / "apart", plan, [good(plan.task_at(0), 0)]).path)


def test_a_run_of_format_1_equals_itself(tmp_path, capsys):
    old = shutil.copytree(FIXTURE, tmp_path / "old")
    compare(old, old)
    assert "+0.000" in capsys.readouterr().out


@pytest.mark.rig
def test_the_page_shows_both_conversations_side_by_side(runs, browser, tmp_path):
    compare(*runs)
    browser.get((runs[1] / "compare.html").as_uri())
    assert "+0.313 ± 0.277" in find(browser, "#title").text and count(browser, "#moves button") == 3
    find(browser, "#moves button:nth-child(3)").click()
    a, b = find(browser, "#side-a"), find(browser, "#side-b")
    assert f"{HOSTILE} 1" in a.text and f"{HOSTILE} 0.5" in b.text and "task 3" in b.text
    assert a.rect["y"] == b.rect["y"] and a.rect["x"] + a.rect["width"] < b.rect["x"]
    find(browser, "#side-b .row button:nth-child(2)").click()
    assert f"{HOSTILE} 0.75" in b.text
    assert (count(browser, "img"), browser.title, browser.get_log("browser")) == (0, "rolloutd compare", [])
    browser.save_screenshot(tmp_path / "compare.png")
