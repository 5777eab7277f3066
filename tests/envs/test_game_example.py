"""The TextArena example, against the library itself."""

import random
import re

import pytest
import textarena

from rolloutd.clients import Client, Model
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint
from tests.shared_data import ROOT

pytestmark = pytest.mark.rig


@pytest.mark.parametrize("name", ["TicTacToe-v0", "KuhnPoker-v0"])
def test_seats_get_the_librarys_rewards_for_the_same_moves(name):
    dice = random.Random(0)

    def play(body):
        offered = re.findall(r"\[\w+\]", body["messages"][-1]["content"].rpartition("\n")[2])
        return "<think>[0] or [bet]?</think>" + (dice.choice(offered) if offered and dice.random() < 0.9 else "pass")

    example = ROOT / "examples/games/two_players.py"
    with (
        ScriptedEndpoint(play) as endpoint,
        Daemon(example, "--workers", "1", "--option", f"game={name}") as daemon,
        Client(daemon.address) as client,
    ):
        groups = list(client.stream(range(8), n=4, model=Model("policy", endpoint.url)))
        [batch] = client.batches(
            groups=1, n=32, model=Model("toy", tokens=True), tasks=[0], epochs=1, need_signal=False
        )
    outcomes = set()
    for trace in (trace for group in (*groups, *batch.groups) for trace in group):
        game = textarena.make(name)
        game.reset(num_players=2, seed=trace.task_idx)
        assert [game.step(move)[0] for move in trace.info["moves"]][-1]
        rewards = game.close()[0]
        assert [chat.reward for chat in trace.chats.values()] == [rewards[0], rewards[1]]
        assert all(row.reward == rewards[int(row.chat[-1])] for row in trace.sequences()) and not trace.token_breaks
        outcomes.add((rewards[0], rewards[1]))
    assert outcomes >= {(1, -1), (-1, 1)} and len(batch.arrays()["rewards"]) >= 32
