import itertools
import statistics

import pytest

from rolloutd.evals.plan import Shuffle
from rolloutd.evals.rescore import Change, Changes
from rolloutd.evals.rows import ResultRow
from rolloutd.evals.summary import summarize
from rolloutd.protocol.trace import Timings, Trace, Usage
from tests.evals.runs import failed, folder_of, good, plan_of, seats


def summary_for(path, groups, **settings):
    plan = plan_of(len(groups), max(map(len, groups)), **settings)
    lines = [
        failed(task, number) if reward is None else good(task, number, reward)
        for task, group in enumerate(groups)
        for number, reward in enumerate(group)
    ]
    return summarize(folder_of(path, plan, reversed(lines)), plan)


def test_errors_are_not_zeros(tmp_path):
    summary = summary_for(tmp_path, [[1, None], [None, None], [1]])
    assert (summary.rollouts, summary.errors, summary.scored, summary.missing) == (5, 3, 2, 1)
    assert (summary.mean_reward, summary.pass_at_k, summary.equal_group_share) == (1, {"1": 1}, None)


def test_a_rollout_without_tool_errors_counts_in_their_mean(tmp_path):
    plan = plan_of(1, 4)
    lines = [good(0, 0, metrics={"tool_errors": 6}), good(0, 1), good(0, 2), failed(0, 3)]
    summary = summarize(folder_of(tmp_path, plan, lines), plan)
    assert (summary.tool_errors, summary.rollouts_with_tool_errors, summary.metrics) == (6, 1, {"tool_errors": 2})


def test_a_run_of_only_errors_has_no_mean(tmp_path):
    summary = summary_for(tmp_path, [[None]])
    assert (summary.mean_reward, summary.standard_error, summary.pass_at_k) == (None, None, {})


def test_repeating_each_task_does_not_shrink_the_standard_error(tmp_path):
    rewards = [0, 1, 1, 0.25]
    expected = pytest.approx(statistics.stdev(rewards) / 2)
    assert summary_for(tmp_path, [[reward] for reward in rewards]).standard_error == expected
    assert summary_for(tmp_path, [[reward] * 8 for reward in rewards]).standard_error == expected


def test_standard_error_with_unequal_groups(tmp_path):
    # The mean is 0.5 and the tasks' residuals are 0.5 and -0.5, so sqrt(0.5 * 2 / 1) / 4.
    assert summary_for(tmp_path, [[1, 1, 0], [0, None, None]]).standard_error == pytest.approx(0.25)


def test_pass_at_k_equals_trying_every_subset(tmp_path):
    groups = [[1, 0, 0, 0, 0], [0, 0.5, 0, 0, 0], [1, 1, 0, 1, 0]]
    expected = {
        str(k): statistics.mean(1 in subset for group in groups for subset in itertools.combinations(group, k))
        for k in (1, 2, 4, 5)
    }
    assert summary_for(tmp_path, groups).pass_at_k == pytest.approx(expected)
    assert summary_for(tmp_path, groups, pass_threshold=0.5).pass_at_k["5"] == 1


def test_equal_groups_need_two_scores(tmp_path):
    summary = summary_for(tmp_path, [[1, 1], [0, 0], [0, 1], [0.5, 1], [1, None]])
    assert (summary.groups, summary.equal_group_share) == (4, 0.5)


def test_named_rewards_truncation_tokens_latency_and_causes(tmp_path):
    plan = plan_of(103, 1)
    lines = [
        good(
            task,
            0,
            rewards={"even": float(task % 2 == 0)},
            metrics={"odd": float("nan") if task else 3.0},
            truncated=task < 10,
            usage=Usage(7, 2),
            timings=Timings(total=task + 1),
        )
        for task in range(100)
    ]
    lines += [
        failed(100, 0, "no", "scoring", rewards={"even": 9}),
        failed(101, 0, "no 'a' in 5 s"),
        failed(102, 0, "no 'b' in 9 s"),
    ]
    summary = summarize(folder_of(tmp_path, plan, lines), plan)
    assert (summary.rewards, summary.metrics) == ({"even": 0.5}, {"odd": 3})
    assert (summary.truncated, summary.truncated_share) == (10, 0.1)
    assert (summary.tokens["input"], summary.tokens["output"]) == (700, 200)
    assert summary.latency == {"mean": 50.5, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    causes = [(error.phase, error.count, error.cause) for error in summary.errors_by_cause]
    assert causes == [("model", 2, "no 'a' in 5 s"), ("scoring", 1, "no")]


def test_a_group_is_all_equal_only_if_each_players_rewards_are(tmp_path):
    plan = plan_of(4, 2, shuffle=Shuffle(0, 100))
    games = [[1.0, -1.0], [1.0, 1.0], [0.0, 1.0]]
    lines = [good(plan.task_at(i), n, 0.0, chats=seats(white)) for i in range(3) for n, white in enumerate(games[i])]
    lines += [good(plan.task_at(3), 0, 0.3), good(plan.task_at(3), 1, 0.1 + 0.2)]
    assert summarize(folder_of(tmp_path, plan, lines), plan).equal_group_share == 0.5


def test_a_rescore_counts_a_game_whose_winner_changed():
    changes = Changes()
    for task, white in enumerate([1.0, -1.0]):
        changes.add(ResultRow(task, 0, 0.0, None, chats=seats(1.0)), Trace(reward=0.0, chats=seats(white)))
    assert changes == Changes(unchanged=1, fell=1, largest=[Change(1, 0, 1.0, -1.0, "white")])
