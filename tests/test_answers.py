import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from nanorl import is_correct
from nanorl.tasks.evaluation import pass_at_k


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
        ("12, or else 13", "12"),
        (r"\boxed{12} or \boxed{13}", "13"),
        ("aabcc", "aabc"),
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


def test_pass_at_k_is_the_unbiased_estimate():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    with pytest.raises(ValueError, match="at least 5 samples"):
        pass_at_k(4, 1, 5)


def test_we_agree_with_gsm8ks_own_labels_on_its_model_solutions(public_data):
    lines = (public_data / "gsm8k" / "example_model_solutions.jsonl").read_bytes().splitlines()
    verdicts = [
        is_correct(solution["solution"], row["ground_truth"].rpartition("A: ")[2]) == solution["is_correct"]
        for row in map(json.loads, lines)
        for solution in row.values()
        if isinstance(solution, dict)
    ]
    assert len(verdicts) == 5276 and sum(verdicts) >= 5270
