import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from random import Random

import pytest

from nanorl import is_correct
from nanorl.answers import latex
from nanorl.answers.check import fault_of, gold_of, is_marked, vote
from nanorl.data.reader import read_problems
from tests.support import CASES, run


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("$1,250.", "1250"),
        (r"\boxed{1{,}250}", "1250"),
        ("It is 64, in all, I think.", "64"),
        ("**19**", "19"),
        (r"\boxed{12 \text{ cm}}", "12"),
        ("3 1/2", "3.5"),
        ("42", "042"),
        (r"\boxed{\frac{3}{4}}", "3/4"),
        (r"\boxed{15}, so \boxed{15}", "15"),
        ("#### 9 " + "a" * 500, "9"),
        ("20-8=12", "12"),
        ("It fell by 3, to -8.", "-8"),
        ("Answer: 7 (of the 10)", "7"),
        ("<answer>Paris</answer> in 1900", "Paris"),
        ("aabc", "aabc"),
        ("72", "48 + 24 = 72\n#### 72"),
        ("In 2020, 15 people came.", "15"),
        (r"<think>\boxed{3}? No.</think>\boxed{4}", "4"),
        (r"Put it in \boxed{}. So \boxed{x = 5}", "5"),
        (r"<answer>\boxed{30^\circ}</answer>", "30"),
        ("Answer: paris.", "Paris"),
        ("**Answer**: Paris", "Paris"),
        ("The answer is Paris.", "Paris"),
        ("Answer: B) Paris", "B"),
        ("#### Step 1: add\n3+4=7\n#### 2. Double\nSo it is 14.", "14"),
        ("**Answer:**\n\\[\n42\n\\]", "42"),
        (r"So it is \(42\).", "42"),
        ("**Answer:** In 2 weeks he earns $300.", "300"),
        ("Answer: x = 5 (since 2*5 = 10)", "5"),
        ("<answer>The answer is 42</answer>", "42"),
        (r"\boxed{60 \text{ km/h}}", "60"),
        (r"\boxed{€12}", "12"),
        ("The area is 12 cm^2.", "12"),
        ("It is 12 cm in all", "12 cm"),
        ("It is –5.", "-5"),
        ("12", r"Since 3 + 9 is, we get $\boxed{12}$."),
        # Spellings
        (r"\boxed{-\dfrac 1 4}", "-0.25"),
        (r"\boxed{\frac{-1}4}", r"-\tfrac14"),
        (r"It is $2\frac12$ cups.", "2.5"),
        (r"\boxed{\left( \frac{1}{2}, 3 \right]}", "(0.5,3]"),
        (r"\boxed{x^2+1}", "$x^{2} + 1$"),
        (r"\boxed {\mathbf{7}}", r"So it is $\boxed 7$."),
        (r"\fbox{7}", "7"),
        (r"\boxed{\$1,\!250.50}", "1250.5"),
        (r"It is $\$18$.", r"\$18"),
        ("He lost -$5.", "-5"),
        (r"\boxed{1\,000\,000}", "1,000,000"),
        ("It is 40\u202f125.", r"40\;125"),
        # Units and percent signs
        ("35", r"35\%"),
        (r"\boxed{35\text{ percent}}", "35%"),
        (r"So it is \(35\,\%\).", "0.35"),
        (r"\boxed{2\pi \text{ m}}", r"2\pi"),
        (r"\boxed{\sqrt3}", r"\sqrt{3}\text{ cm}^2"),
        (r"\boxed{5\,\mathrm{kJ}}", "5"),
        (r"\boxed{9.8 \text{ m/s}^2}", "9.8"),
        ("It is 30 degrees.", r"30^\circ"),
        ("It is 20°C.", "20"),
        ("She came 5th.", "5"),
        (r"\boxed{5^{\text{th}}}", "5"),
        ("Answer: 7 a.m.", "7 AM"),
        ("It weighs 12kg.", "12"),
        ("So 1600g + 1000g = 2600g.", "2600"),
        ("She earns $9.00/hour.", "9"),
        (r"\boxed{48m^2}", "48 m²"),
        ("It is 48 m^2.", "48m²"),
        ("It is 9.8m/s².", "9.8"),
        ("It is 12yd²", "12"),
        # Blank boxes, and lists
        (r"2 + \boxed{?} = 9. Answer: 7", r"$\boxed{7}$ and $\boxed{\square}$ agree."),
        (r"\boxed{?}", r"It ends in $\boxed{?}$"),
        (r"\boxed{\quad} + \boxed{?} + \boxed{\text{ }} + \boxed{\hspace{1cm}} = \boxed{7}", "7"),
        (r"I put it in \boxed{answer}: \boxed{7}", r"$\boxed{7}$ fills $\boxed{\phantom{00}}$."),
        (r"\boxed{5} and \boxed{2}", r"The roots are $\boxed{2}$ and $\boxed{5}$."),
        (r"\boxed{x = 5 \text{ or } x = 2}", r"$x=\boxed{2}$, $x=\boxed{5}$"),
        ("So the roots are 2 and 5.", r"$\boxed{2}$ or $\boxed{5}$"),
        ("Answer: 1, 2, 3", "1,2,3"),
        ("The roots are -2 and 3.", "3,-2"),
        (r"\boxed{\sqrt2, -\sqrt2}", r"-\sqrt{2}, \sqrt{2}"),
        (r"\boxed{(3, 4), (1, 2)}", "(1, 2), (3, 4)"),
        ("Answer: ant, bee, cat", "[ant, bee, cat]"),
        (r"\boxed{2000, 1000}", r"$\boxed{1,000}$ and $\boxed{2,000}$"),
        (r"\boxed{0.5, 2}", r"\frac12,2"),
        # Multiple choice
        ("The answer is (B).", "B"),
        ("The correct answer is **B. cod**.", "(B)"),
        ("Answer: Option B", r"\text{(B)}"),
        ("Answer: B, because cod is a fish.", "B"),
        ("The answer is B\nCod is a fish.", "B"),
        (r"\boxed{\textbf{(B)}\ 12}", "B"),
        (r"\boxed{\textbf{(B) } 12}", "12"),
        (r"\boxed{12}", r"\textbf{(B)}\ 12"),
        (r"\boxed{\text{B}}", "B) cod"),
        ("Answer: D. Both A and B", "D"),
        ("Answer: B (cod)", "B"),
        (r"\boxed{B \text{ cod}}", "B"),
        (r"\boxed{B. A cod}", "B"),
        # Prose around the answer
        (r"Answer: $5$. Note that $x = 3$.", "5"),
        (r"Answer: \[ x+1 \] as shown in step 2", "x + 1"),
        (r"Final Answer: The final answer is $\sqrt{2}$. I hope it is correct.", r"\sqrt2"),
        ("So the point is $(3, 4)$.", "(3,4)"),
        ("Answer: (3, 4). It lies in quadrant 1.", "(3,4)"),
        ("Answer: Paris. Thanks for asking.", "Paris"),
        ("Answer: St. Louis", "St. Louis"),
        (r"\boxed{\text{no solution}}", "No solution"),
        (r"\boxed{\text{The total is } 12}", "12"),
        ("Answer: 5 cats + 3 cats = 8 cats", "8"),
        ("Answer: 12 (3 * 4)", "12"),
        ("\\[\n\\text{Total} = 3 \\times 4\n= 12 \\text{ apples}\n\\]", "12"),
        ("\\begin{align*}\nx &= 3 + 4 \\\\\n&= 7 \\\\\n\\end{align*}", "7"),
        (r"So $\sqrt{2} \approx 1.41$.", "1.41"),
        ("The answer is 42!", "42"),
        ("She pays $5 a day.", "5"),
        ("It costs $5 and she has 10$ left", "10"),
        ("Total - 12", "12"),
        ("So 5 is the value of $ab$.", "5"),
        ("Team B 18<|im_end|>", "18"),
        ("It is 50€", "50"),
        ("She got 312 + 450 = 762 M&Ms.", "762"),
        ("3+4=7\n7*2=14\n14+1=15", "15"),
        ("x = 5, y = 7, z = 12", "12"),
        ("Answer: 3*4 = 12, 12+1 = 13", "13"),
        (r"\boxed{\text{Area} = 12}", "12"),
        ("- 12 apples", "12"),
        ("Answer: *12* 🎉", "12"),
        ("There are many (12 in all).", "12"),
        ("He is a 12-year-old.", "12"),
        ('{"result": 42}', "42"),
        ("答案是42。", "42"),
        ("La respuesta es 42", "42"),
        ("<<512+377=889>>889", "889"),
    ],
)
def test_right(response, gold):
    assert is_correct(response, gold)


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("-8", "8"),
        ("312", "12"),
        ("(1,2)", "12"),
        ("", "12"),
        ("", ""),
        ("1e-9", "2e-9"),
        (r"\boxed{12} or \boxed{13}", "13"),
        ("aabcc", "aabc"),
        ("(cba)", "abc"),
        *[
            (hedge, gold)
            for hedge in ("12, or else 13", "Answer: 12 or 13", "11, 12, 13", "#### 12 13 14")
            for gold in ("12", "13")
        ],
        (r"\boxed{12, 13}", "12"),
        (r"\boxed{12} <answer>13</answer>", "12"),
        (r"Answer: 2\sqrt{3}", "2"),
        (r"\boxed{5 million}", "5"),
        (r"\boxed{2 x}", "2"),
        ("Answer: 7 PM", "7 AM"),
        ("Answer: 7 p.m.", "7 AM"),
        (r"\boxed{2 m}", "2 cm"),
        (r"It is $2\sqrt{3}$.", "3"),
        (r"It is 5\pi", "5"),
        ("Answer: 5 million", "5"),
        ("Answer: 12, 13", "12"),
        ("Answer: 12 (or 13)", "12"),
        ("Answer: A) or B)", "A"),
        ("Answer: B. cod or C", "B"),
        ("A. hake\nB. cod", "A"),
        ("Answer: A cod", "A"),
        (r"\boxed{B, C}", "B"),
        (r"\boxed{C. cod}", "B. cod"),
        (r"\boxed{E. faecalis}", "E. coli"),
        ("Answer: 12. Or maybe 13.", "12"),
        ("Answer: Paris. Or London.", "Paris"),
        ("It is 12 cm or 13 cm", "13"),
        ("So x = 2 or x = 5.", "5"),
        (r"So $x = 2 \text{ or } x = 5$.", "5"),
        (r"\boxed{5 \text{ or more}}", "5"),
        (r"\boxed{2, 5, 7}", r"$\boxed{2}$ and $\boxed{5}$"),
        (r"\boxed{3, 2, 1}", "[1, 2, 3]"),
        (r"\boxed{[3, 2, 1]}", "[1, 2, 3]"),
        ("Answer: cat, ant, bee", "[ant, bee, cat]"),
        (r"\boxed{1, 2, 2}", "1, 1, 2"),
        (r"\boxed{(4, 3), (1, 2)}", "(1, 2), (3, 4)"),
        ("Answer: 48m³", "48 m²"),
        ("It is 1+2m²", "3"),
        (r"\boxed{4}", "4m^2"),
        (r"\boxed{(-3, 4]}", "(-3,4)"),
        (r"\boxed{y = 5}", "x = 5"),
        (r"\boxed{12\text{ cm}^3}", r"12\text{ cm}^2"),
        (r"\boxed{0.35\%}", r"35\%"),
        (r"\boxed{\delta}", r"\Delta"),
        (r"\boxed{R^2}", "r^2"),
        (r"\boxed{2 xy}", "2"),
        (r"\boxed{\frac12 h}", "1/2"),
        (r"\boxed{2(3)}", "5"),
        (r"\boxed{2\,3}", "5"),
        (r"\boxed{2^{-99}}", "2^{-98}"),
        ("Answer: 5!", "5"),
        ("It is 2**3", "23"),
        ("It is (1, 2).", "2"),
        ("It is at 7:30.", "30"),
        ("So x >= 3", "3"),
        ("It is 2m + 1", "1"),
        ("It is 5g.", "5 kg"),
        ("--8", "8"),
        ("Answer: $A$, $B$", "A"),
        ("Answer: $x+1$ or $x$", "x+1"),
        (r"\boxed{x + 2 m}", "x+2"),
        (r"\boxed{\text{less than } 5}", "5"),
        (r"\boxed{2 \text{ Millions}}", "2"),
        ("Answer: mn + 2", "2"),
        ("Answer: x = 2, x = 5", "5"),
        ("It is gcd(4)", "4"),
        ("It is $5!$.", "5"),
        ("It is 5! - 2", "-2"),
        (r"It is \frac52!", "2.5"),
        (r"It is $1 \\ 2$", "2"),
        ("47+38", "85"),
        ("47+38", "38"),
        (r"We need $47 \times 38$.", "1786"),
    ],
)
def test_wrong(response, gold):
    assert not is_correct(response, gold)


@pytest.mark.parametrize(
    "response",
    ["9^{9^{9^9}}", r"\boxed{9^{9^{9^9}}}", "1/0", "9" * 5000, "9e999999999", r"\boxed{" * 5000, "1 " * 50_000],
    ids=len,
)
def test_what_would_take_for_ever_to_evaluate_is_wrong_from_any_thread(response):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(is_correct, response, "9").result(timeout=30) is False


LATEX = [
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}", True),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
    (r"Answer: $2^{10}$", "1024", True),
    (r"\boxed{\left( 1, 2 \right)}", "(1,2)", True),
    (r"Answer: $\binom52$. Thanks.", "10", True),
    (r"\boxed{0.5\sqrt2}", r"\frac{\sqrt2}{2}", True),
    (r"\boxed{\sqrt8 \text{ cm}}", r"2\sqrt{2}", True),
    (r"\boxed{2(3)}", "6", True),
    ("$9^2$", "81", True),
    ("So it is 9^2.", "81", True),
    ("<answer>9^2</answer>", "81", True),
    ("#### 9^2", "81", True),
    (r"\sqrt{81}", "9", True),
    ("(B) 81", "81", True),
    (r"\boxed{b+a}", "a+b", True),
    (r"\boxed{\frac\pi{\sqrt{4}}}", r"\frac{\pi}{2}", True),
    (r"\boxed{P = \frac{\sqrt2}{2}}", r"\frac{1}{\sqrt2}", True),
    (r"\boxed{-3, 3}", r"\pm 3", True),
    (r"\boxed{2x - y + 3 = 0}", "2x + 3 = y", True),
    (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", True),
    (r"\boxed{(2,1)}", "(1,2)", False),
    (r"\boxed{(1,2)}", "12", False),
    (r"\boxed{10^{-9}}", "2e-9", False),
    (r"\boxed{3.14}", r"\pi", False),
    (r"\boxed{\sqrt2} or \boxed{\sqrt3}", r"\sqrt{2}", False),
]


def test_latex_is_compared_by_value_from_any_thread():
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda case: is_correct(*case[:2]), LATEX)) == [case[2] for case in LATEX]


def test_a_comparison_that_overruns_is_wrong_and_the_next_one_works(monkeypatch):
    monkeypatch.setattr(latex, "_SECONDS", 0.3)
    assert not is_correct(r"\boxed{(99 \cdot 99)^{999 \cdot 999 \cdot 999}}", "9")
    monkeypatch.undo()
    assert is_correct(r"\boxed{\sqrt{81}}", "9")


def test_plain_text_is_checked_against_a_number_without_math_verify(tmp_path):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    program = """
import random, nanorl
random.seed(0)
for _ in range(5000):
    nanorl.is_correct("".join(random.choices("0189^_+=<([{})x!.", k=6)), "81")
print(nanorl.is_correct("81", "81"), nanorl.is_correct("9^2", "81"))
try:
    nanorl.is_correct("$9^2$", "81")
except nanorl.UserError as error:
    print(error)
"""
    said = run(sys.executable, "-c", program, env={"PYTHONPATH": str(tmp_path)}).stdout
    assert said.startswith("True False\n") and "pip install --upgrade math-verify" in said


def test_a_gold_answer_that_cannot_be_compared_by_value_is_reported():
    assert "math-verify cannot read" in fault_of(r"\frac{1}{") and fault_of(r"\sqrt{2}") is None
    assert "long text" in fault_of("She has twelve more than he does, so she must have had forty in all")
    assert "not one" in fault_of("3,5") and [fault_of(gold) for gold in ("1,250", "Paris", "12 cm")] == [None] * 3


def test_in_a_vote_equal_numbers_join_and_missing_answers_abstain():
    assert vote(r"\boxed{0.5}", "7") == vote("It is 1/2.", "7") != vote("2", "7")
    assert vote(r"\boxed{1, 2}", "3, 4") == vote(r"\boxed{2, 1}", "3, 4")
    assert vote("No idea.", "7") is None and vote(r"\boxed{1} \boxed{2}", "7") is None


def test_any_number_in_any_wrapping_equals_itself_and_no_other():
    random = Random(0)
    wrappings = [
        "{}",
        "So it is {}.",
        "3 + 4 = 7\n#### {}",
        "**Answer:** ${}",
        r"\boxed{{{}}} of 9",
        "<answer>{}</answer>",
    ]
    for _ in range(2000):
        cents = random.choice([1, -1]) * random.randrange(10 ** random.randint(1, 9))
        value = Fraction(cents, 100)
        written = random.choice([f"{cents / 100:.2f}", f"{cents / 100:,.3f}", str(value)])
        response = random.choice(wrappings).format(written)
        assert is_correct(response, str(value)), response
        assert not any(is_correct(response, str(other)) for other in {-value, value * 10, value + 1} - {value}), (
            response
        )


@pytest.mark.parametrize("line", (CASES / "answers.jsonl").read_bytes().splitlines())
def test_answers_that_are_easy_to_misread(line):
    case = json.loads(line)
    assert is_correct(case["response"], case["gold"]) == case["right"]


# With different primes above 10 for A and B, none of these equals A, B, or the digits that it holds.
NOT_ITS_DIGITS = r"""
    \frac{A}{B} ; \dfrac{A}{B}x ; \frac{x}{B} ; \frac{\pi}{B} ; \frac{A}{\sqrt{B}} ; A\frac{1}{B} ; \frac1A ; \sqrt{A}
    \sqrt A ; A\sqrt{B} ; \sqrt[A]{B} ; A + \sqrt{B} ; \sqrt{A} + B ; A^B ; A^{B} ; A^{-B} ; x^A ; e^{A} ; A\pi ; A \pi
    \pi A ; Aπ ; √A ; A² ; x_A ; x_{A} ; A_B ; A_{B} ; \overline{A} ; 0.\overline{A} ; A.\bar{B} ; \pm A ; A \pm B
    \binom{A}{B} ; {A \choose B} ; {A \over B} ; \log A ; \log_A B ; \ln(A) ; \sin A^\circ ; A\cos B ; A \cdot B
    A \times 10^{B} ; A \div B ; Ax ; A x ; A\,x ; Ai ; A + Bi ; A\mathrm{i} ; A\mathbf{v} ; A\theta ; At
    A\text{ million} ; A\text{ squared} ; \frac{A}{B}\pi ; \tfrac{A}{B} ; 2\,\sqrt{A} ; \frac{A}{\text{total}}
    x < A ; x \le A ; x \neq A ; x \not= A ; A \pmod{B} ; (A, B) ; [A, B) ; \{A, B\} ; \langle A, B \rangle ; A:B
    \vec{A} ; A' ; A^\circ B' ; A\ldots ; A, \dots, B ; \sum_{i=A}^{B} i ; f(A) ; -\left|A\right| ; A\quad B ; A^T
"""
FRAMES = [
    r"\boxed{@}",
    "<answer>@</answer>",
    "Answer: @",
    "Answer: $@$. Done.",
    "#### @",
    "It is @.",
    r"So \(@\) it is",
]


def test_no_answer_is_accepted_because_its_latex_was_stripped():
    random = Random(0)
    forms = [form.strip() for form in re.split("[;\n]", NOT_ITS_DIGITS) if form.strip()]
    for form in forms:
        a, b = map(str, random.sample([13, 17, 19, 23, 29, 31], 2))
        maths = form.replace("A", a).replace("B", b)
        digits = re.sub(r"\D", "", maths)
        for frame in FRAMES:
            response = frame.replace("@", maths)
            assert not [gold for gold in (a, b, digits) if is_correct(response, gold)], response
        assert not is_correct(rf"\boxed{{{random.choice([a, b, digits])}}}", maths), maths
        assert is_correct(rf"\boxed{{{maths}}}", maths) and is_correct(f"Answer: ${maths}$. Done.", maths), maths


def test_nested_latex_is_accepted_exactly_for_its_own_value():
    random = Random(0)
    steps = [
        (r"\frac{@}{7}", lambda value: value / 7),
        (r"\frac17 \cdot (@)", lambda value: value / 7),
        (r"\left(@\right)^2", lambda value: value**2),
        (r"3\left(@\right)", lambda value: 3 * value),
        (r"@ + 3!", lambda value: value + 6),
        (r"\sqrt4 + @", lambda value: value + 2),
    ]
    for _ in range(40):
        value = Fraction(random.randint(2, 9))
        maths = str(value)
        for form, apply in random.sample(steps, 2):
            maths, value = form.replace("@", maths), apply(value)
        numbers = re.findall(r"\d+", maths)
        for gold in (str(value), numbers[0], numbers[-1], "".join(numbers)):
            assert is_correct(rf"\boxed{{{maths}}}", gold) == (Fraction(gold) == value), (maths, gold)


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        ("48 + 24 = 72\n#### 1,002", "1,002"),
        (r"It is $\boxed{\dfrac{1}{2}}$, or $\boxed{0.5}$.", "0.5"),
        (r"One side is $\boxed{3}$, and so the area is $\boxed{\text{9 cm}^2}$.", r"\text{9 cm}^2"),
        (r"First we get $\boxed{3}$. Adding 4 and 0 gives $\boxed{7}$.", "7"),
        (r"The least is $\boxed{2}$ and the greatest is $\boxed{5}$.", "2 and 5"),
        ("(a) $\\boxed{1}$\n(b) $\\boxed{2}$\n(c) $\\boxed{3}$", "1 and 2 and 3"),
    ],
)
def test_a_solutions_gold_is_its_last_box_as_written_and_those_listed_with_it(solution, gold):
    assert gold_of(solution) == gold and gold_of(gold) == gold and fault_of(gold) is None


def test_a_blank_box_is_no_second_answer_and_a_choice_votes_for_its_letter():
    assert is_marked(r"\boxed{\phantom{0}} is \boxed{7}") and not is_marked(r"\boxed{\phantom{0}}")
    assert vote(r"\boxed{B. cod}", "A") == vote("Answer: (B)", "A") != vote("Answer: C", "A")


def test_any_text_gets_a_verdict():
    random, parts = (
        Random(0),
        [*"0129/.,-e^{}$ \n=²٣", r"\boxed{", r"\frac", "####", "Answer:", "<answer>", "</answer>", "or"],
    )
    for _ in range(5000):
        response, gold = ("".join(random.choices(parts, k=random.randrange(12))) for _ in range(2))
        assert is_correct(response, gold) in (True, False) and hash(vote(response, gold)) is not None


def test_we_agree_with_gsm8ks_own_labels_on_its_model_solutions(public_data):
    lines = (public_data / "gsm8k" / "example_model_solutions.jsonl").read_bytes().splitlines()
    cases = [
        (solution["solution"], row["ground_truth"].rpartition("A: ")[2], solution["is_correct"])
        for row in map(json.loads, lines)
        for solution in row.values()
        if isinstance(solution, dict)
    ]
    disputed = [(text[-60:], gold, label) for text, gold, label in cases if is_correct(text, gold) != label]
    assert len(cases) == 5276 and disputed == []


def test_every_reference_solution_of_gsm8k_is_accepted(public_data):
    problems = [p for name in ("train", "test") for p in read_problems(public_data / "gsm8k" / f"{name}.jsonl")]
    assert len(problems) == 8792 and all(is_correct(p.demonstration, p.answer) for p in problems)
    assert not any(fault_of(p.answer) for p in problems)
