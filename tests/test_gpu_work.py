"""The work that a GPU's host does, and the work that the large recipes would give a card. Nothing here is timed."""

import copy
import pickle
import runpy
from unittest import mock

import torch

from nanorl import Config, Episode, Rollouts
from nanorl.engine import parallel
from tests.support import CPU, ROOT


def two_episodes():
    """The first has two turns, with an observation between them."""
    first = Episode([1, 2], entropy=[0.5, 0.25, 0.125])
    first.append_action(3, -0.1)
    first.append_reward(2.0)
    first.append_observation([4, 5])
    first.append_action(6, -0.2)
    first.append_action(7, -0.3)
    first.append_reward(3.0)
    return [first, Episode([8, 8, 8], 1, [9], [-0.4], entropy=[1.0])]


def test_padding_puts_each_number_on_its_own_token():
    batch = Rollouts.of(two_episodes(), CPU, torch.float64)
    assert batch.tokens.tolist() == [[1, 2, 3, 4, 5, 6, 7], [8, 8, 8, 9, 0, 0, 0]]
    assert batch.acted.tolist() == [[0, 0, 1, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0, 0]]
    assert batch.sampler_logp.tolist() == [[0, 0, -0.1, 0, 0, -0.2, -0.3], [0, 0, 0, -0.4, 0, 0, 0]]
    assert batch.sampler_entropy.tolist() == [[0, 0, 0.5, 0, 0, 0.25, 0.125], [0, 0, 0, 1, 0, 0, 0]]
    assert batch.turn_reward.tolist() == [[0, 0, 2, 0, 0, 0, 3], [0] * 7]


def test_episodes_from_another_rank_give_the_same_batch():
    episodes = two_episodes()
    sent = copy.deepcopy(episodes)
    with mock.patch.object(parallel, "size", return_value=2):
        for episode in sent:
            parallel.prepare_to_gather(episode)
    batches = (Rollouts.of(each, CPU, torch.float64) for each in (pickle.loads(pickle.dumps(sent)), episodes))
    torch.testing.assert_close(*(batch._tensors() for batch in batches), rtol=0, atol=0)


def test_a_gpu_reads_few_needless_keys_and_attends_to_little_padding():
    benchmark, recipe = runpy.run_path(str(ROOT / "benchmarks" / "gpu_work.py")), "gsm8k-llama-1b"
    counts = benchmark["count"](Config(recipe=recipe), benchmark["WORKLOADS"][recipe], rounds=0)
    assert 1 < counts["pages"]["keys_read_over_needed"] < 1.25 < counts["slots"]["keys_read_over_needed"]
    padding = counts["padded_share"]
    assert padding["flash"] == 0 and padding["buckets"] < 0.15 < padding["plain"]
