"""The numbers that describe a batch, and all that finished while it was filled."""

from collections import Counter, defaultdict

from ...protocol.trace import Trace
from .advantages import mean

DROPS = ("no_signal", "keep", "stale", "failed")


class Tally:
    def __init__(self) -> None:
        self._counts = Counter(dict.fromkeys([f"dropped/{why}" for why in (*DROPS, "spares", "tokens")], 0))
        self._counts.update(failed_rollouts=0, tasks_given_up=0)
        self._samples = defaultdict[str, list[float]](list)

    def finished(self, env: str, group: list[Trace]) -> None:
        """Count a group before any filter. The filters keep the tasks of middling difficulty, which hides progress."""
        self._counts["dropped/spares"] += group[0].dropped
        for trace in group:
            if trace.reward is None:
                self._counts.update(["failed_rollouts", f"errors/{trace.error.code if trace.error else 'error'}"])
                continue
            self._samples["reward"].append(trace.reward)
            self._samples[f"reward/{env}"].append(trace.reward)
            for name, chat in trace.chats.items():
                if name and chat.reward is not None:
                    self._samples[f"reward/{env}/{name}"].append(chat.reward)

    def dropped(self, why: str, group: list[Trace]) -> None:
        self._counts[f"dropped/{why}"] += 1
        self.wasted(group)

    def wasted(self, traces: list[Trace]) -> None:
        self._counts["dropped/tokens"] += sum(trace.usage.output_tokens for trace in traces)

    def gave_up(self) -> None:
        self._counts["tasks_given_up"] += 1

    def delivered(self, env: str, group: list[Trace], staleness: int) -> None:
        self._samples["staleness"].append(staleness)
        for trace in group:
            self._samples[f"batch_reward/{env}"].append(trace.reward or 0.0)
            self._samples["sampled_tokens"].append(trace.usage.output_tokens)
            self._samples["turns"].append(sum(turn.trained for turn in trace.turns))
            self._samples["truncated"].append(trace.truncated)

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = dict(self._counts)
        for name, values in self._samples.items():
            if name in ("staleness", "sampled_tokens", "turns"):
                metrics |= {f"{name}/mean": mean(values), f"{name}/max": max(values)}
            else:
                metrics[name] = mean(values)
        return metrics
