"""Follows docs/guides/bad-reward.md: runs its commands as they stand, and clicks where it says."""

import json
import re

import pytest

from tests.evals.browser import find, points, shows, values
from tests.shared_data import ROOT
from tests.test_docs import blocks, run_script

GUIDE = ROOT / "docs/guides/bad-reward.md"


def run_commands(folder):
    """Returns what they printed."""
    (folder / "examples").symlink_to(ROOT / "examples")
    result = run_script("".join(blocks(GUIDE, "sh")), folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def open_last(browser, env, measure):
    points(browser, env, measure)[-1].click()
    shows(browser, "#detail h3", env)


def replies_and_answer(browser):
    replies = []
    for number in (*range(1, 8), 0):  # Rollout 0 is open at first, and each click must change the heading.
        find(browser, f"#detail button[title='Rollout {number}']").click()
        shows(browser, "#detail h3", f"rollout {number}")
        replies.append(find(browser, ".message.assistant .text").text)
    return replies, json.loads(find(browser, ".task .code").text)


@pytest.mark.rig
def test_the_guide_finds_a_broken_tool_a_length_limit_and_a_strict_grader(browser, tmp_path):
    printed = run_commands(tmp_path)
    assert "step 19: reward 0.00" in printed and "step 0: reward 0.00" not in printed
    browser.get((tmp_path / "runs/flat/view.html").as_uri())
    guide = " ".join(GUIDE.read_text().split())
    assert set(re.findall(r"\*\*(.*?)\*\*", guide)) <= set(find(browser, "#plots").text.splitlines())
    browser.save_screenshot(tmp_path / "recording.png")

    # Each environment shows its own symptom and no other's.
    symptoms = {"calculator": ["tools"], "long_sums": ["truncated"], "invoices": []}
    for env, expected in symptoms.items():
        assert (values(browser, env, "reward")[-1], values(browser, env, "flat")[-1]) == ("0", "100%")
        assert [name for name in ("tools", "truncated", "errors") if values(browser, env, name)[-1] != "0%"] == expected

    assert values(browser, "calculator", "tools")[0] == "0%" and values(browser, "calculator", "reward")[0] != "0"
    open_last(browser, "calculator", "tools")
    assert "IndexError: pop from an empty deque" in find(browser, ".message.tool .code").text
    assert "`IndexError: pop from an empty deque`" in guide
    find(browser, "main").screenshot(str(tmp_path / "conversation.png"))

    assert set(values(browser, "long_sums", "tokens")) == {"8"}
    open_last(browser, "long_sums", "truncated")
    assert f"`{find(browser, '.cut').text}`" in guide
    replies, answer = replies_and_answer(browser)
    assert answer[:8] in replies and len(answer) > 8

    open_last(browser, "invoices", "reward")
    replies, answer = replies_and_answer(browser)
    assert "," in answer and answer.replace(",", "") in replies
    assert browser.get_log("browser") == []

    good = [json.loads(line) for line in (tmp_path / "good.jsonl").read_text().splitlines()]
    assert len(good) > 100 and {(line["env"], line["reward"]) for line in good} == {("calculator", 1.0)}
