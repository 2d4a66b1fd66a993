"""What the tests of data, tasks and training need from inside nanorl/run/, nanorl/tasks/ and a Source.

When that code moves, only this file has to follow.
"""

import nanorl
from nanorl.data.settings import TaskSettings
from nanorl.run import hardware
from nanorl.tasks import generated, gsm8k, loading, sentiment, tldr
from nanorl.tasks.evaluation import best_of_k, majority_at_k, pass_at_k, summarise
from nanorl.tasks.loading import overlap, some_of
from nanorl.tasks.reward_model import RewardModel
from tests.rewards import zero

__all__ = [
    "best_of_k",
    "generated",
    "gsm8k",
    "hardware",
    "majority_at_k",
    "overlap",
    "pass_at_k",
    "sentiment",
    "some_of",
    "summarise",
    "tldr",
]


def load_split(task=None, data=None, eval_data=None, *, hold_out=True, pairs=False, **settings):
    """A run's problems: `.train` and `.held_out`."""
    data, eval_data = (path and str(path) for path in (data, eval_data))
    return loading.load_split(task, data, eval_data, TaskSettings(**settings), hold_out=hold_out, pairs=pairs)


def given_episodes(policy, data, algo="sft", **settings):
    """All that the algorithm would train on, in the data's order. A pair is two episodes."""
    hp = nanorl.Hyperparameters(max_new_tokens=settings.pop("max_new_tokens")) if "max_new_tokens" in settings else None
    source = nanorl.make_source(policy, data, hp=hp, algo=algo, **settings)
    return [episode for group in source.data for episode in group]


def prompt_ids(policy, data, **settings):
    """The prompts that RL would sample from, in the data's order."""
    task = nanorl.make_source(policy, data, zero, algo="grpo", **settings).data
    return [task.env(problem, seed=0).reset() for problem in range(len(task))]


def played_episodes(source):
    """Those of its last batch. Each one's `log` is its line of samples.jsonl."""
    return source.episodes


def reward_model_scores(folder, prompts, completions):
    judge = RewardModel(str(folder))
    judge.model = judge.source.load()
    return judge(prompts, completions, [True] * len(prompts))
