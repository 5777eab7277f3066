"""The marks in math-replies.jsonl and in this file are model-labelled."""

import gzip
import json
from pathlib import Path

import pytest

from rolloutd.envs import final_answer
from rolloutd.envs.builtin.math import Math, MathProblem, Problem
from rolloutd.envs.builtin.math_compare import read_answer, states
from tests.envs.harness import serve
from tests.shared_data import shared

# A task's answer, a box's content that equals it, and one that does not.
BOXES = r"""
1.6e-19 | 1.60 \cdot 10^{-19} | 1.7e-19
6.02214076e23 | 6.02214 \times 10^{23} | 6.02215 \times 10^{23}
(1e-9, 2) | (10^{-9}, 2.0) | (2e-9, 2)
10^{-30} | 1E-30 | 10^{-31}
\sqrt{2} \cdot 10^{-20} | \frac{2}{\sqrt2 \cdot 10^{20}} | \sqrt{3} \cdot 10^{-20}
\frac{1}{3} | 0.333333 | 0.33
\frac{1}{3} | 0.\overline{3} | 0.333334
\frac{1000000}{3} | 333333.33 | 333333
1000001 | 1000001.0 | 1000000.0
123456.78 | 123{,}456.78 | 123456.79
2^{200} | 4^{100} | 2^{200}+1
0 | 0.0 | 0.0000001
0.3 | 0.30000000000000004 | 0.300001
\pi | 3.14159 | 3.14
\begin{pmatrix} 1e-9 \\ 1/3 \end{pmatrix} | \begin{pmatrix} 10^{-9} \\ 0.333333 \end{pmatrix} | \begin{pmatrix} 0 \\ 1/3 \end{pmatrix}
y = 2e-09 x | y = 2 \times 10^{-9} x | y = 3 \times 10^{-9} x
2e-1 | -1+2e | 2e
12.5\% | 12.5 | 1.25
0.25 | 25\% | 0.25\%
25 | 25 \text{ percent} | 2500
2t | t+t | 2
4 | 4\,\mathrm{m} | 4m
2ab | 2 ba | 2
\frac{1}{2} m g h | \frac{mgh}{2} | \frac{1}{2} mg
2x/y | \frac{2x}{y} | 2
2xy/z | \frac{2xy}{z} | 2
3 | 3 \text{ m/s}^2 | 3\mathrm{i}
5 \text{ cm} | 5 centimeters | 5 \text{ m}
15\mbox{ cm}^2 | 15 \text{ square centimeters} | 15 \text{ cm}
5 | 5 apples | 5 \text{ or more}
5000000 | 5 \text{ million dollars} | 5 \text{ billion}
4:30 \text{ p.m.} | 4:30 PM | 2:15 \text{ p.m.}
52_8 | 52_{8} | 52_9
1234567 | 1\,234\,567 | 1\,234
15 | 015 | 3 5
100,200 | 200, 100 | 100
1,000 | 1000 | 1, 0
(1,200) | (1, 200) | (200, 1)
1 \pm \sqrt{2} | 1-\sqrt2, 1+\sqrt2 | 1+\sqrt{2}
x = \pm 3 | \{-3, 3\} | x = 3
x=2, y=3 | y=3, x=2 | x=3, y=2
x=2, y=3 | (2,3) | 3, 2
(2,3) | y=3, x=2 | x=2 \text{ or } x=3
30^\circ, 60^\circ | 60, 30 | 30°
(-\infty, 2) \cup (3, \infty) | x<2 \text{ or } x>3 | x<2
(7, \infty) | x > 7 | x \ge 7
x \le 4 | x ≤ 4 | x < 4
R - r | -r + R | r - R
\text{east} | East | seat
No | \textbf{no} | on
B | \textbf{(B) } 12 | \text{B or C}
12 | \textbf{(B) } 12 | B
2\pi | 2π | 2
x^2+1 | x²+1 | 2x+1
3.5 | 3½ | 3 1/3
-2.5 | -2\frac{1}{2} | -1.5
\frac{\sqrt{3}}{2} | sqrt(3)/2 | sqrt(3/2)
\frac{2}{3} | \frac{2}{3} \approx 0.67 | 0.67
['\frac{1}{2}', '3'] | 3, 0.5 | 3
1.5e-12 | 1.5 x 10^-12 | 1.5\text{e-}11
\log_2 100 | 2\log_2 10 | \log 2100
3a+2b | 3a+2\mathrm{b} | 3a+2\mathrm{c}
5 | \text{Answer: } 5 | \text{at least } 5
4:30 | 04:30 | 2:15
The answer is $5$. | 5 | 6
1050.25 | \$1,050.25 | 150.25
x^2+1=0 | 2x^2+2=0 | x^2+4=0
x^2+y^2=-1 | x^2+y^2+1=0 | x^2+y^2=-4
x+y+z=0 | -x-y-z=0 | 0
(1,2) | 1, 2 | \{1,2\}
\{1,2\} | 2, 1 | (1,2)
1:2:3 | 2:4:6 | 1:6
12:30:15 | 12:30:15 | 4:10:5
6 | (2)(3) | 2(4)
1 | 2\left(\frac{1}{2}\right) | (2)\frac{3}{2}
30 | \binom{5}{2}\binom{3}{1} | 20\binom{5}{2}
\log_2(8) | 3 | \log_2(4)
-2 | \sqrt[3]{-8} | ∛8
21 | \color{red}{21} | \phantom{21}
21 | \large\mathtt{21} | \text{21 dozen}
21 | \text{The answer is 21} | \text{The answer is not 21}
21 | \text{Rs. } 21 | 21 \text{ 万}
21 | 21\ \Omega | 21\omega
21 | 21\,\mu\text{m} | 21\mu
21 | 21 \text{ times} | 21 \text{ times two}
2 | \text{two} | \text{three}
H | \text{Option H} | \text{(G) } 12
30^\circ 15' | 30°15' | 30^\circ
\frac{1}{6} | 0.1\dot{6} | 0.16
\frac{1}{3} | 0.333... | 0.333
\begin{cases} x=1 \\ y=2 \end{cases} | y=2, x=1 | x=2, y=1
2 或 3 | 3, 2 | 2
"""  # noqa: E501

REPLIES = [
    ("21", r"\boxed{21} and then \boxed{2", 1),
    ("21", r"\boxed{\boxed{21}}", 1),
    ("21", r"\boxed{6} rows hold 3 or 4 each, so in all there are \boxed{21}", 1),
    ("21", r"\boxed{18}, or rather \boxed{21}", 1),
    ("21", r"\boxed{6} and the total is \boxed{21}", 1),
    ("21", r"\boxed{21}. No, it is \boxed{18}.", 0),
    ("21", r"\boxed{18} \boxed{21}", 0),
    ("21", "- $\\boxed{18}$\n- $\\boxed{21}$", 0),
    ("21", r"$\boxed{18}$ crates, or possibly $\boxed{21}$", 0),
    ("21", r"\boxed{18} \quad \text{or} \quad \boxed{21}", 0),
    ("21", r"It is \boxed{18}. It could also be \boxed{21}.", 0),
    ("21", r"\boxed{18} if rows count, otherwise \boxed{21}", 0),
    ("21", r"\boxed{18} The final answer is $21$. I hope", 0),
    ("2, 5", r"One root is \boxed{5}. Dividing leaves the other, \boxed{2}.", 1),
    ("2, 5", r"The sum is \boxed{7}. So x = \boxed{2} or x = \boxed{5}.", 1),
    ("2, 5", r"\boxed{2} and \boxed{5}. In all: \boxed{2, 5}", 1),
    ("2, 5", r"\boxed{1}, \boxed{2} and \boxed{5}", 0),
    ("2, 5", r"\boxed{2, 4} or \boxed{2, 5}", 0),
    ("(2, 3)", r"$x = \boxed{2}$, $y = \boxed{3}$", 1),
    ("21", "The answer is 18 or 21.", 0),
    ("21", "The answer is not 21.", 0),
    ("21", "The answer is 18. No, the answer is 21.", 1),
    ("21", "**Final Answer**\n\n\\[\n21\n\\]\nThat took 3 steps.", 1),
    ("21", "#### Step 2\nShe pays $3 each and $21 in all.", 1),
    ("21", "So 3 * 7 = 21.", 1),
    ("21", "The answer is 21 (3 rows of 7).", 1),
    ("21", "<answer>21</answer> after 3 tries", 1),
    ("5", "The answer is 5 million.", 0),
    ("3.5", "The answer is 3 1/2", 1),
    ("x+1", "Answer: 1 + x", 1),
    ("C", "The answer is (C).", 1),
    ("Yes", "Answer: **yes**, because 2 is even", 1),
    ("21", "The answer is 18, since 3 + 18 = 21", 0),
    ("21", "To find the answer: 3 rows of 7.\nThat makes 21.", 1),
    ("21", '{"answer": 21}', 1),
    ("1.6e-19", "Answer: 1.6e-19 C", 1),
    ("21", r"\boxed{18} 或 \boxed{21}", 0),
    (
        "21",
        r"\boxed{18}. Alternatively, if the spare crate is counted among the rows of that long shelf, \boxed{21}",
        0,
    ),
    ("21", r"\boxed{21} \boxed{\text{Q.E.D.}}", 1),
    ("21", "<|begin_of_box|>21<|end_of_box|> after 3 tries", 1),
    ("21", "The answer is 21<|im_end|>", 1),
    ("21", "答案是21。", 1),
    ("0", "", 0),
]


def mark(answer, reply):
    return states(final_answer(reply), read_answer(MathProblem(prompt="?", answer=answer).answer))


@pytest.mark.parametrize("line", BOXES.strip().splitlines())
def test_a_box_is_compared_by_its_value(line):
    answer, right, wrong = line.split(" | ")
    assert (mark(answer, rf"\boxed{{{right}}}"), mark(answer, rf"\boxed{{{wrong}}}")) == (True, False)


@pytest.mark.parametrize(("answer", "reply", "want"), REPLIES)
def test_the_stated_answer_is_found(answer, reply, want):
    assert mark(answer, reply) == want


def test_the_task_class_keeps_its_first_name():
    assert Problem(prompt="?", answer="So 3 * 7.\n#### 21").answer == "21"


async def test_hard_replies_get_their_marks_and_a_broken_answer_is_an_error():
    cases = [json.loads(line) for line in Path(__file__).with_name("math-replies.jsonl").read_bytes().splitlines()]
    async with serve(Math) as served:
        traces = [await served.one({"prompt": case["reply"], "answer": case["answer"]}) for case in cases]
        assert [case for case, trace in zip(cases, traces, strict=True) if trace.reward != case["want"]] == []
        assert (await served.one({"prompt": "1", "answer": r"\frac{1}{"})).error.code == "bad_reward"


@pytest.mark.rig
def test_math500_solutions_score_and_their_neighbours_answers_do_not():
    rows = [json.loads(line) for line in gzip.decompress(shared("data/math500.jsonl.gz").read_bytes()).splitlines()]
    assert [row["answer"] for row in rows if not mark(row["answer"], row["solution"])] == []
    pairs = [(rows[index - 1]["answer"], row) for index, row in enumerate(rows)]
    matched = [
        (other, row["answer"]) for other, row in pairs if other != row["answer"] and mark(other, row["solution"])
    ]
    assert (len(rows), matched) == (500, [("5", "x=5")])


@pytest.mark.rig
@pytest.mark.parametrize(("model", "correct"), [("6b_verification", 515), ("175b_finetuning", 458)])
def test_more_gsm8k_solutions_score_as_published(model, correct):
    answers = [json.loads(line)["answer"] for line in shared("data/gsm8k-test.jsonl").read_bytes().splitlines()]
    lines = gzip.decompress(shared("data/gsm8k-more-solutions.jsonl.gz").read_bytes()).splitlines()
    rows = [json.loads(line)[model] for line in lines]
    marks = [mark(answer, row["solution"]) for answer, row in zip(answers, rows, strict=True)]
    assert (marks, sum(marks)) == ([row["is_correct"] for row in rows], correct)
