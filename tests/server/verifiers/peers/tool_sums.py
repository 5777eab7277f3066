"""A verifiers 0.4 taskset whose tool is an MCP server. It has no harness of its own, so a stock one plays it."""

import verifiers.v1 as vf


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two integers."""
        return a + b


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=0.5)
    async def correct(self, trace: vf.Trace) -> float:
        return float("nan" if self.data.answer == "nan" else self.data.answer in trace.last_reply)


class Sums(vf.Taskset[SumTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())]

    def load(self):
        return [SumTask(SumData(prompt=f"What is {i} + 40?", answer=str(i + 40)), self.config.task) for i in range(4)]


__all__ = ["Sums"]

if __name__ == "__main__":
    Calculator.run()
