"""Runs in the sandbox. Reads an order from standard input, and prints "ready" and then the score."""

import base64
import contextlib
import json
import pickle
import re
import signal
import sys

import reasoning_gym

# These scorers pass the answer to `eval`, or to sympy, which calls it. The sandbox protects the machine. The score
# needs protection too: `entry["answer"]` evaluates to the right answer, and a call of `print` could forge a score.
EVALUATING = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "puzzle24", "intermediate_integration", "simple_integration", "polynomial_multiplication"),
}
MATHEMATICS = re.compile(
    r"(?:a|arc)?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|erf|Integral|Rational|[aA]bs|[a-zA-Z_]|[A-Z]+"
)


def is_only_data(answer: str) -> bool:
    """Whether evaluating the answer can do no more than build lists and formulas."""
    has_attribute = re.search(r"\.[\s\\]*[A-Za-z_]", answer)
    calls_with_text = "(" in answer and re.search("['\"]", answer)  # sympy evaluates a function's text argument.
    names = re.findall(r"[A-Za-z_]\w*", answer)
    return answer.isascii() and not (has_attribute or calls_with_text) and all(map(MATHEMATICS.fullmatch, names))


def main() -> None:
    order = json.load(sys.stdin)
    entry, answer = pickle.loads(base64.b64decode(order["entry"])), order["answer"]
    with contextlib.redirect_stdout(sys.stderr):
        dataset = reasoning_gym.create_dataset(order["generator"], size=1, seed=0, **order["settings"])
        if entry["answer"] is not None:
            dataset.score_answer(entry["answer"], entry)  # A scorer that raises at its own answer is broken.
            if answer == entry["answer"].strip():
                answer = entry["answer"]  # Some end in white space, which a final answer never does.
    print("ready", flush=True)
    if order["generator"] in EVALUATING and answer != entry["answer"] and not is_only_data(answer):
        sys.exit("the answer is code")
    signal.setitimer(signal.ITIMER_PROF, order["seconds"])  # CPU time, so that a busy machine fails no right answer.
    with contextlib.redirect_stdout(sys.stderr):
        score = float(dataset.score_answer(answer, entry))
    print(score)


if __name__ == "__main__":
    main()
