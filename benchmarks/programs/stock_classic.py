"""The single-turn work as a classic environment, and verifiers 0.2's server for it. Usage: ADDRESS WORKERS"""

import sys

import verifiers as vf
from datasets import Dataset


def correct(completion: list, answer: str) -> float:
    return float(completion[-1]["content"].endswith(answer))


def load_environment() -> vf.Environment:
    dataset = Dataset.from_list([{"question": "What is 6 * 7?", "answer": "42"}])
    return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[correct]))


if __name__ == "__main__":
    from verifiers.serve import ZMQEnvServer

    ZMQEnvServer.run_server("stock_classic", address=sys.argv[1], num_workers=int(sys.argv[2]), log_level="WARNING")
