import json
import random
import re

import pytest

from rolloutd.evals import page
from rolloutd.evals.page import write_page
from rolloutd.protocol.trace import Branch
from tests.evals.browser import count, find, shows
from tests.evals.runs import failed, folder_of, good, plan_of, seats

HOSTILE = (
    "</script><!--<script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">$style &lt;"
)


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def page_of(path, plan, lines):
    write_page(folder_of(path, plan, lines), plan, path / "view.html")
    return path / "view.html"


def hostile_page(path):
    call = {"id": "1", "type": "function", "function": {"name": HOSTILE, "arguments": HOSTILE}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": HOSTILE}, {"type": "image_url", "image_url": {"url": "x"}}],
        },
        {"role": "assistant", "content": None, "reasoning_content": HOSTILE, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "\x1b[2J\0\u202e" + "w" * 50_000},
        {"role": HOSTILE, "content": HOSTILE},
    ]
    named = {HOSTILE: 1.0, "__proto__": 2.0}
    fields = {"rewards": named, "info": named, "stop_condition": HOSTILE, "branches": [Branch(chat(HOSTILE, "\ud800"))]}
    plan = plan_of(1, 2, sampling={HOSTILE: HOSTILE})
    plan.env.name = plan.model.name = HOSTILE
    return page_of(path, plan, [good(0, 0, messages=messages, **fields), failed(0, 1, HOSTILE, HOSTILE, HOSTILE)])


def test_no_result_adds_markup_to_the_file(tmp_path):
    html = hostile_page(tmp_path).read_text()
    assert html.count("</script>") == html.count("<script") == 4
    assert "<img" not in html and "<!--" not in html


def test_long_conversations_are_shortened_to_fit_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "CONVERSATION_BYTES", 10_000)
    lines = [
        good(0, 0, messages=chat("short", "<" + "x" * 99_998 + ">")),
        good(0, 1, messages=chat("short", "y" * 4000)),
    ]
    blocks = re.findall(r'id="r0-\d">(.*)</script>', page_of(tmp_path, plan_of(1, 2), lines).read_text())
    long, short = (json.loads(block)["messages"][1]["content"] for block in blocks)
    assert len(long) < 5000 and re.fullmatch(r"<x+\n.*more characters in results.jsonl.*\nx+>", long)
    assert short == "y" * 4000


@pytest.mark.rig
def test_hostile_text_stays_text(browser, tmp_path):
    browser.get(hostile_page(tmp_path).as_uri())
    detail = find(browser, "#detail").text
    assert f"{HOSTILE}({HOSTILE})" in detail and f"tool: {HOSTILE}" in detail
    assert r"\u001b[2J\u0000\u202e" in detail and "Show all 50,021 characters" in detail
    assert HOSTILE in find(browser, "#tasks").text
    browser.save_screenshot(tmp_path / "hostile.png")
    find(browser, "#detail button[title='Rollout 1']").click()
    assert HOSTILE in find(browser, ".message.error .text").text
    assert browser.title == f"{HOSTILE} · {HOSTILE}"
    assert (count(browser, "img"), count(browser, "script")) == (0, 4)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.get_log("browser") == []


@pytest.mark.rig
def test_a_run_with_no_results_yet_has_a_page(browser, tmp_path):
    browser.get(page_of(tmp_path, plan_of(), []).as_uri())
    assert "4 missing" in find(browser, "#subtitle").text
    assert browser.get_log("browser") == []


@pytest.mark.rig
def test_ten_thousand_rollouts_can_be_filtered_sorted_and_read(browser, tmp_path):
    chance = random.Random(0)

    def line(task, number):
        if task % 500 == 7 and number == 2:
            return failed(task, number, "the sandbox died")
        reward = 2.0 if (task, number) == (1234, 1) else round(chance.random(), 3)
        return good(
            task, number, reward, messages=chat(f"Question {task}", f"Reply {task}/{number}. " + "So on. " * 400)
        )

    lines = (line(task, number) for task in range(2500) for number in range(4))
    browser.get(page_of(tmp_path, plan_of(2500, 4), lines).as_uri())
    assert "of 10,000 rollouts" in find(browser, "#cards").text
    assert count(browser, "body *:not(script)") < 1000
    browser.save_screenshot(tmp_path / "large.png")

    find(browser, "#next").click()
    assert find(browser, "#count").text == "21–40 of 2,500 tasks"
    find(browser, "#tasks tr:nth-child(2)").click()
    assert "Reply 21/0." in find(browser, "#detail").text

    find(browser, ".bin:last-child").click()
    assert "Task 1234, rollout 1" in find(browser, "#detail").text
    find(browser, ".bin:last-child").click()

    find(browser, "option[value=errors]").click()
    assert (count(browser, "#tasks tr"), find(browser, ".message.error .text").text) == (5, "the sandbox died")
    find(browser, "[data-sort=index]").click()
    assert find(browser, "#tasks td").text == "2007"
    find(browser, "option[value=all]").click()

    find(browser, "#search").send_keys("reply 2499/3.")
    assert shows(browser, "#detail", "Task 2499, rollout 3")
    assert count(browser, "#tasks tr") == 1
    assert browser.get_log("browser") == []


@pytest.mark.rig
def test_a_game_shows_its_seats_and_is_all_equal_only_if_they_are(browser, tmp_path):
    games = [[1.0, -1.0], [1.0, 1.0]]
    lines = [good(task, n, 0.0, chats=seats(white)) for task in range(2) for n, white in enumerate(games[task])]
    browser.get(page_of(tmp_path, plan_of(), lines).as_uri())
    assert "white (chat) 0.500 black (chat) -0.500" in " ".join(find(browser, "#means").text.split())
    find(browser, "option[value=flat]").click()
    assert (count(browser, "#tasks tr"), find(browser, "#tasks td").text) == (1, "1")
