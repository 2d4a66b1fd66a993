"""The work that a GPU's host does, and the settings that it makes. Nothing here is timed."""

import copy
import pickle
from unittest import mock

import pytest
import torch

from nanorl import Episode, Rollouts
from nanorl.engine import parallel
from nanorl.run import hardware
from tests.support import CPU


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
    tensors = ({name: x for name, x in vars(batch).items() if torch.is_tensor(x)} for batch in batches)
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("users_choice", ["highest", "high", "medium"])
def test_under_tf32_a_user_can_ask_torch_for_the_precision_and_afterwards_it_is_theirs(users_choice):
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    untouched = [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision(users_choice)
    try:
        with hardware._tf32():
            assert torch.get_float32_matmul_precision() != "highest"
        assert torch.get_float32_matmul_precision() == users_choice
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, precision in zip(backends, untouched, strict=True):
            backend.fp32_precision = precision
