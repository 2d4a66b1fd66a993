"""The two worlds in which working a problem out pays, for lesson 20 and for the student's own trainer."""

import io
import shutil
import tempfile
import weakref
from contextlib import redirect_stdout

import nanorl
from lessons import lab
from lessons.worlds import Puzzles, Question

WARM_UP_STEPS = 800  # by then, it can also answer the shortest problems at once


class Reasoning(Puzzles):
    """One of train.py's tasks, with its answer checker, which reads only the final answer."""

    def __init__(self, policy: nanorl.Policy, config: nanorl.Config) -> None:
        assert config.task
        self._pose(policy, *nanorl.task_rows(config.task), config.max_new_tokens)

    def is_right(self, question: Question, completion: list[int]) -> bool:
        stopped = completion[-1] in self.tokenizer.stop_ids
        return stopped and nanorl.is_correct(self.tokenizer.text(completion), question.answer)


def digit_sums(options: lab.Options) -> Reasoning:
    """`--task think`, with the tiny model. A run of no steps only warms it up."""
    folder = tempfile.mkdtemp()
    config = nanorl.Config(
        task="think",
        steps=0,
        start_steps=options.count(WARM_UP_STEPS),
        eval_problems=1,
        seed=options.seed,
        device="cpu",
        quiet=True,
        out=folder,
    )
    with redirect_stdout(io.StringIO()):  # it would name files in the scratch folder
        nanorl.train(config)
    policy = nanorl.load(f"{folder}/start", device="cpu")
    weakref.finalize(policy, shutil.rmtree, folder, ignore_errors=True)  # until then, `save` copies files from it
    return Reasoning(policy, config)


def arithmetic(options: lab.Options) -> Reasoning:
    """`--task arithmetic`, with the published model of `--recipe think`."""
    config = nanorl.Config(recipe="think", **({"max_new_tokens": 2} if options.short else {}))
    assert config.model
    return Reasoning(nanorl.load(config.model, dtype="auto", device="cpu"), config)
