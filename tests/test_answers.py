import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from random import Random

import pytest

from nanorl import is_correct
from nanorl.tasks import latex
from nanorl.tasks.answers import fault_of, vote
from nanorl.tasks.reader import read_problems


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
        (r"\boxed{2 m}", "2 cm"),
        (r"It is $2\sqrt{3}$.", "3"),
        (r"It is 5\pi", "5"),
        ("Answer: 5 million", "5"),
        ("Answer: 12, 13", "12"),
        ("Answer: 12 (or 13)", "12"),
        ("Answer: A) or B)", "A"),
    ],
)
def test_wrong(response, gold):
    assert not is_correct(response, gold)


@pytest.mark.parametrize(
    "response", ["9^{9^{9^9}}", r"\boxed{9^{9^{9^9}}}", "1/0", "9" * 5000, "9e999999999", r"\boxed{" * 5000], ids=len
)
def test_what_would_take_for_ever_to_evaluate_is_wrong_from_any_thread(response):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(is_correct, response, "9").result(timeout=30) is False


LATEX = [
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}", True),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
    (r"Answer: $2^{10}$", "1024", True),
    (r"\boxed{\left( 1, 2 \right)}", "(1,2)", True),
    (r"\boxed{(2,1)}", "(1,2)", False),
    (r"\boxed{(1,2)}", "12", False),
    (r"\boxed{10^{-9}}", "2e-9", False),
    (r"\boxed{3.14}", r"\pi", False),
    (r"\boxed{\sqrt2} or \boxed{\sqrt3}", r"\sqrt{2}", False),
]


def test_latex_is_compared_by_value_from_any_thread():
    pytest.importorskip("math_verify")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda case: is_correct(*case[:2]), LATEX)) == [case[2] for case in LATEX]


def test_a_comparison_that_overruns_is_wrong_and_the_next_one_works(monkeypatch):
    pytest.importorskip("math_verify")
    monkeypatch.setattr(latex, "_SECONDS", 0.3)
    assert not is_correct(r"\boxed{(99 \cdot 99)^{999 \cdot 999 \cdot 999}}", "9")
    monkeypatch.undo()
    assert is_correct(r"\boxed{\sqrt{81}}", "9")


def test_without_math_verify_latex_is_text_and_such_a_gold_answer_is_reported(monkeypatch):
    monkeypatch.setattr(latex, "available", lambda: False)
    assert is_correct(r"\boxed{\sqrt{2}}", r"\sqrt{2}") and not is_correct(r"\boxed{\sqrt2}", r"\sqrt{2}")
    assert "pip install math-verify" in fault_of(r"\sqrt{2}")
    assert "long text" in fault_of("She has twelve more than he does, so she must have had forty in all")
    assert "not one" in fault_of("3,5") and [fault_of(gold) for gold in ("1,250", "Paris", "12 cm")] == [None] * 3


def test_in_a_vote_equal_numbers_join_and_missing_answers_abstain():
    assert vote(r"\boxed{0.5}", "7") == vote("It is 1/2.", "7") != vote("2", "7")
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


def test_any_text_gets_a_verdict(monkeypatch):
    monkeypatch.setattr(latex, "available", lambda: False)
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
