"""Lesson 20's table of process rewards, and its task."""

import torch

from lessons import grading, lab, reasoning
from nanorl.support.user_code import import_file

LESSON = grading.COURSE / "20_reasoning"


def test_the_table_of_process_rewards_is_what_the_solution_computes():
    page = (LESSON / "README.md").read_text(encoding="utf-8")
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| `7")]
    totals = torch.tensor([list(map(int, row[0].strip("`"))) for row in rows])
    process_rewards = import_file(grading.COURSE / "solutions" / "20_reasoning.py").process_rewards
    computed = process_rewards(torch.tensor([[7, 4, 2, 5]] * 3), totals).int().tolist()
    assert [row[3] for row in rows] == [", ".join(map(str, steps)) for steps in computed]
    assert [row[2] for row in rows] == [str(int(last == 8)) for last in totals[:, -1]]


def test_only_the_final_answer_of_a_finished_completion_is_rewarded():
    world = reasoning.digit_sums(lab.Options(seed=0, short=True))
    question, eos = world.train[0]._replace(answer="8"), world.tokenizer.stop_ids[:1]
    texts = {"Answer: 8": True, "<think>7238</think>Answer: 8": True, "<think>7138</think>Answer: 3": False}
    assert {text: world.is_right(question, world.tokenizer.encode(text) + eos) for text in texts} == texts
    assert not world.is_right(question, world.tokenizer.encode("Answer: 8"))
    assert world.defaults["max_new_tokens"] == 16  # from which the lesson computes a token's price
