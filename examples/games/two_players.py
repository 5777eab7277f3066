"""A two-player game from TextArena, in which the policy takes both seats.

pip install textarena
rolloutd check examples/games/two_players.py --option game=KuhnPoker-v0
"""

import random
from contextlib import contextmanager

import textarena
from pydantic import BaseModel, PositiveInt

from rolloutd.envs import Env, Rollout, Task, Trace, final_answer, reward


class Deal(Task):
    prompt: str = ""
    seed: int


@contextmanager
def own_dice(dice: random.Random):
    """TextArena seeds and draws from the global generator, which all of a worker's games would share."""
    outside = random.getstate()
    random.setstate(dice.getstate())
    try:
        yield
    finally:
        dice.setstate(random.getstate())
        random.setstate(outside)


class TwoPlayers(Env[Deal]):
    class Options(BaseModel):
        game: str = "TicTacToe-v0"
        count: PositiveInt = 1000

    options: Options

    def tasks(self):
        return [Deal(seed=seed) for seed in range(self.options.count)]

    async def rollout(self, task: Deal, r: Rollout) -> None:
        seats = [r.chat(name=f"player {seat}") for seat in range(2)]
        # The raw form tells a player only what is new, so that each seat stays one training row.
        game, dice, done = textarena.make(f"{self.options.game}-raw"), random.Random(), False
        with own_dice(dice):
            game.reset(num_players=2, seed=task.seed)
        r.info["moves"] = []
        while not done:
            seat, news = game.get_observation()
            # Only the game's own words: a player's reply may give its cards away.
            told = "\n".join(text for sender, text, _ in news if sender == textarena.GAME_ID)
            # A player that has run out of room makes no move, and so loses.
            reply = "" if r.stopped else await seats[seat].send(told)
            r.info["moves"].append(move := final_answer(reply)[-1000:])
            with own_dice(dice):
                done, _ = game.step(move)
        r.info["outcome"] = {f"player {seat}": score for seat, score in game.close()[0].items()}

    @reward
    def outcome(self, trace: Trace) -> dict[str, float]:
        return trace.info["outcome"]
