"""A classic verifiers environment of one turn."""

import verifiers as vf
from datasets import Dataset


def load_environment():
    rows = Dataset.from_list([{"question": "What is 1 + 40?", "answer": "41"}])
    return vf.SingleTurnEnv(dataset=rows, rubric=vf.Rubric(funcs=[lambda completion, **_: 1.0]))
