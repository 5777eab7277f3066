"""The page for a recording. recording-1/ was recorded from tests/server/recording/studio.py, and must keep opening."""

import random
import shutil
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from rolloutd.clients import load_traces
from rolloutd.evals import page_recording
from rolloutd.evals.recorded import RecordingIndex
from rolloutd.protocol.recording import encode_trace, group_lines, segment_name
from rolloutd.protocol.trace import NamedChat, Trace, TraceError, Turn
from tests.daemon import CLI, until
from tests.evals.browser import count, find, points, shows, values
from tests.evals.runs import seats
from tests.evals.test_page import HOSTILE, chat

FIXTURE = Path(__file__).with_name("recording-1")


def lines(group, version, scores, env="sums", weight=1.0, reply="Reply", **fields):
    traces = [
        Trace(
            env=env,
            policy_version=version,
            reward=reward,
            error=TraceError("model", "the engine is down") if reward is None else None,
            messages=chat(f"Question {group}", f"{reply} {group}/{member}."),
            **fields,
        )
        for member, reward in enumerate(scores)
    ]
    return group_lines([encode_trace(trace, tokens=False) for trace in traces], str(group), weight)


def recording_of(folder, *groups):
    shutil.copy(FIXTURE / "recording.json", folder)
    (folder / segment_name(1)).write_bytes(b"".join(groups))
    return folder


def page_of(folder, into=None):
    index, page = RecordingIndex(folder), (into or folder) / "view.html"
    index.update()
    page_recording.write_recording_page(index, page)
    return page


@contextmanager
def served(folder):
    with subprocess.Popen([*CLI, "view", folder, "--serve"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def test_format_1_keeps_opening(project):
    traces = load_traces(FIXTURE)
    assert [trace.policy_version for trace in traces] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert (traces[0].task["answer"], traces[0].tags, traces[2].error.phase) == ("5", ("fixture",), "rollout")
    assert [(row.chat, row.reward) for row in traces[4].sequences()] == [("white", 1.0), ("black", 0.0)]
    assert project.run("view", FIXTURE, "-o", "page.html").strip() == "page.html"
    assert "Wrote 11 conversations" in project.run("export", FIXTURE, "-o", "all.jsonl")
    (project.path / "recording.json").write_text('{"format": 2}')
    assert "Upgrade rolloutd" in project.run("view", ".", status=2)
    assert "no such folder" in project.run("view", "typo", status=2)
    assert "holds no traces" in project.run("view", "quiz.py", status=2)


def test_the_index_follows_a_folder_that_grows_and_shrinks(tmp_path):
    second = lines(2, 0, [1.0])
    index = RecordingIndex(recording_of(tmp_path, lines(1, 0, [1.0, 0.0]), b"damaged\n", second[:50]))
    index.update()
    assert ([len(group.rollouts) for group in index.groups.values()], index.damaged) == ([2], 1)
    with (tmp_path / segment_name(1)).open("ab") as file:
        file.write(second[50:])
    (tmp_path / segment_name(2)).write_bytes(lines(3, 1, [0.0], reply="\ud800"))
    index.update()
    assert ([group.prompt for group in index.groups.values()], index.damaged) == ([f"Question {n}" for n in "123"], 1)
    (tmp_path / segment_name(1)).unlink()
    assert index.traces(0) is None
    index.update()
    assert [index.traces(part)[0]["messages"][1]["content"] for part in index.groups] == ["\ud800 3/0."]


def test_seats_that_differ_are_signal_without_credits_as_in_a_hosted_game(tmp_path):
    def game(group, white):
        return lines(group, 0, [0.0], chats=seats(white), turns=[Turn(0, 1, chat="white"), Turn(0, 1, chat="black")])

    index = RecordingIndex(recording_of(tmp_path, game(1, 1.0), game(1, -1.0), game(2, 1.0), game(2, 1.0)))
    index.update()
    assert [group.signal for group in index.groups.values()] == [True, False]
    assert index.groups[1].rollouts[0].rewards == {"white (chat)": 1.0, "black (chat)": -1.0}


@pytest.mark.rig
def test_it_shows_fields_chats_row_breaks_and_images(browser, tmp_path):
    browser.get(page_of(FIXTURE, tmp_path).as_uri())

    def open_version(version):
        points(browser, "studio", "errors")[version].click()
        shows(browser, "#detail h3", f"version {version}")
        browser.save_screenshot(tmp_path / f"version-{version}.png")

    open_version(1)
    assert "RuntimeError" in find(browser, ".message.error").text
    open_version(2)
    names = [summary.text for summary in browser.find_elements("css selector", ".chat > summary")]
    assert names == ["white · reward 1", "black · reward 0", "umpire · not trained"]
    assert "You are black." in find(browser, ".chat:nth-child(2)").text and count(browser, ".break") == 0
    open_version(3)
    assert "Training row 1 starts here" in find(browser, ".break").text
    assert "And what is 1 + 4?" in find(browser, ".message:has(+ .break)").text
    open_version(4)
    assert until(lambda: find(browser, "#detail img").get_property("naturalWidth")) == 1
    assert 'answer\n"5"' in find(browser, ".task").text
    assert browser.get_log("browser") == []


@pytest.mark.rig
def test_plots_weigh_a_sample_and_join_the_parts_of_a_group(browser, tmp_path):
    sample = [lines(1, 5, [1.0, 1.0], weight=4.0), lines(2, 5, [None, 0.0])]
    apart = [lines(3, 6, [1.0], truncated=True), lines(4, 6, [0.0] * 3, metrics={"tool_errors": 2}), lines(3, 6, [0.0])]
    browser.get(page_of(recording_of(tmp_path, *sample, *apart)).as_uri())
    assert {name: values(browser, "sums", name) for name in ("reward", "errors", "truncated", "tools", "flat")} == {
        "reward": ["0.889", "0.2"],
        "errors": ["10%", "0%"],
        "truncated": ["0%", "20%"],
        "tools": ["0%", "60%"],
        "flat": ["100%", "50%"],
    }
    points(browser, "sums", "truncated")[1].click()
    shows(browser, "#detail", "Reply 3/0.")
    assert (count(browser, "#tasks tr"), count(browser, "#tasks .mark")) == (1, 2)


@pytest.mark.rig
def test_hostile_text_stays_text(browser, tmp_path):
    task = {HOSTILE: HOSTILE, "picture": "data:image/svg+xml;base64,PHN2Zz4="}
    named = {"chats": {HOSTILE: NamedChat(conversation=0)}, "turns": [Turn(0, 1, chat=HOSTILE)]}
    group = lines(1, 0, [1.0], HOSTILE, reply=HOSTILE, task=task, tags=(HOSTILE,), rewards={"__proto__": 1.0}, **named)
    browser.get(page_of(recording_of(tmp_path, group)).as_uri())
    shows(browser, "#detail", HOSTILE)
    assert all(HOSTILE in find(browser, each).text for each in ("#plots", ".task", ".chat summary", ".assistant"))
    assert (count(browser, "img"), count(browser, "script"), browser.title) == (0, 3, tmp_path.name)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert browser.get_log("browser") == []


@pytest.mark.rig
def test_a_served_page_follows_the_recording_and_keeps_its_place(browser, tmp_path):
    with served(recording_of(tmp_path)) as url:
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url.rsplit("/", 2)[0] + "/groups/0")
        browser.get(url)
        shows(browser, "#subtitle", "0 rollouts")
        recording_of(tmp_path, lines(1, 0, [1.0, 0.0]))
        shows(browser, "#detail", "Reply 1/0.")
        (tmp_path / segment_name(2)).write_bytes(lines(2, 1, [0.0]) + lines(3, 2, [1.0, 1.0]))
        (tmp_path / segment_name(1)).unlink()
        shows(browser, "#subtitle", "3 rollouts in 2 groups")
        assert values(browser, "sums", "reward") == ["0", "1"] and "Reply 1/0." in find(browser, "#detail").text
        points(browser, "sums", "reward")[0].click()
        shows(browser, "#detail", "Reply 2/0.")
        assert browser.get_log("browser") == []
        browser.get("about:blank")


@pytest.mark.rig
def test_a_hundred_thousand_rollouts_lead_from_a_point_to_a_conversation(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(page_recording, "CONVERSATION_BYTES", 1_000_000)
    chance = random.Random(0)

    def group(number):
        rewards = [None if number == 7000 else float(chance.random() < number / 12_500) for _ in range(8)]
        return lines(number, number // 25, rewards, env=("sums", "code")[number % 2], task_idx=number)

    browser.get(page_of(recording_of(tmp_path, *map(group, range(12_500)))).as_uri())
    assert "100,000 rollouts in 12,500 groups · this file lacks" in find(browser, "#subtitle").text
    assert count(browser, "body *:not(script)") < 4000
    browser.save_screenshot(tmp_path / "large.png")
    points(browser, "sums", "errors")[28].click()
    shows(browser, "#detail", "the engine is down")  # A rare ending is among the groups that the file has room for.
    assert find(browser, "#chosen h3").text == "sums, versions 280 to 289"
    points(browser, "code", "reward")[-1].click()
    shows(browser, "#detail", "Question 124")
    assert find(browser, "#count").text == "1–20 of 125 groups"
    assert browser.get_log("browser") == []
