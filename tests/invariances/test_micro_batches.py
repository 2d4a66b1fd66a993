"""No memory setting may change a gradient. These compare gradients, because Adam would hide a wrong scale."""

from dataclasses import replace

import pytest
import torch

from nanorl import Hyperparameters, LoRA
from nanorl.engine.batching import balance, learning_rows, map_rows, micro_batches
from nanorl.learner import Learner
from nanorl.logprobs import token_logprobs
from nanorl.loop import Trainer
from nanorl.losses import ppo
from nanorl.pretrained import Pretrained
from nanorl.rollouts import Episode, Rollouts
from nanorl.run.algorithms import load_algorithm
from nanorl.sampler import generate
from tests.support import CPU, EXAMPLES, RL_ALGORITHMS, batch_of, logits, random_model


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Pretrained(random_model(tmp_path_factory.mktemp("reference") / "model", seed=1))


def rollouts(source, samples=3):
    prompts = [[5], [9, 8, 7, 6, 5, 4, 3], [3, 3, 3], [1, 2]]
    stops = source.tokenizer.stop_ids
    episodes = generate(source.load(), prompts, range(4), max_new_tokens=12, stop_ids=stops, samples=samples)
    batch, rows = Rollouts.of(episodes, CPU), torch.arange(4.0 * samples)
    score = rows.sin() if samples == 2 else rows.sin().where(rows != 4, torch.nan)  # a pair always has its scores
    return replace(batch, score=score, greedy_score=batch.group.cos(), sampler_logp=1.05 * batch.sampler_logp)


def gradients(name, source, reference, tokens, **learning):
    """Those of every optimizer step of one batch, for the policy and the critic."""
    algorithm, seen = load_algorithm(name), []
    settings = {"prompts_per_step": 4, "group_size": 3, "max_new_tokens": 12, "kl_coef": 0.1, "entropy_coef": 0.1}

    def learner(arch, weights):
        made = Learner(arch, weights, CPU, lr=0.0, max_grad_norm=0, **learning)
        parameters = list(made.trained().values())
        made.optimizer = torch.optim.SGD(parameters, made.lr)
        made.optimizer.register_step_pre_hook(lambda *_: seen.append(torch.cat([p.grad.flatten() for p in parameters])))
        made.lr = 0.05  # plain SGD, so that later updates are off policy and no rounding is blown up
        return made

    hp = Hyperparameters(**settings, micro_batch_tokens=tokens)
    trainer = Trainer(algorithm, hp, learner(source.arch, source.weight), reference.load())
    if algorithm.critic:
        arch = replace(source.arch, scalar_head=True)
        trainer.critic = learner(arch, lambda name: reference.weight(name)[: 1 if name == "head.weight" else None])
    if algorithm.teacher:
        trainer.teacher = reference.load()
    trainer.step(rollouts(source, samples=2 if algorithm.source == "pairs" else 3))
    assert min(gradient.norm() for gradient in seen) > 0.01
    return seen


@pytest.mark.parametrize("name", [*RL_ALGORITHMS, "sft", "dpo", "distill", *EXAMPLES], ids=lambda n: n[-9:])
def test_gradients_are_the_same_for_any_micro_batch(name, model, reference):
    whole = gradients(name, Pretrained(model), reference, 10**6)
    for tokens in (1, 30, 75):
        for cut, expected in zip(gradients(name, Pretrained(model), reference, tokens), whole, strict=True):
            assert (cut - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", ["grpo", "ppo", "sft", "gspo", "cispo", "dpo", "distill"])
def test_so_are_those_of_lora(name, model, reference):
    whole = gradients(name, Pretrained(model), reference, 10**6, lora=LoRA(2, alpha=2))
    for tokens in (1, 30, 75):
        cuts = gradients(name, Pretrained(model), reference, tokens, lora=LoRA(2, alpha=2))
        for cut, expected in zip(cuts, whole, strict=True):
            assert (cut - expected).norm() < 1e-5 * expected.norm()


def test_the_example_of_gspo_is_the_built_in_one(model, reference):
    example, built_in = (gradients(name, Pretrained(model), reference, 75) for name in (EXAMPLES[0], "gspo"))
    torch.testing.assert_close(example, built_in)


@pytest.mark.parametrize("lora", [None, LoRA(2, alpha=2)])
def test_activation_checkpointing_changes_no_gradient(lora, model, reference):
    source = Pretrained(model)
    kept, recomputed = (gradients("ppo", source, reference, 75, recompute=on, lora=lora) for on in (False, True))
    torch.testing.assert_close(kept, recomputed)


@pytest.mark.parametrize("tokens", [1, 100])
def test_token_losses_of_4_and_0_0_0_have_a_token_mean_of_one(tokens):
    batch = batch_of([[1, 0, 0], [1, 1, 1]], advantage=[[4, 0, 0], [0, 0, 0]])
    batch = replace(batch, weight=ppo.token_mean(batch, Hyperparameters()))
    assert map_rows(lambda micro: micro.weight * micro.advantage, batch, tokens).sum() == 1


def test_a_shared_prompt_gives_the_log_probs_of_separate_rows(model):
    source = Pretrained(model)
    net, batch, seen = source.load(), rollouts(source), []
    hook = net.embedding.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    shared, _ = token_logprobs(net, batch)
    hook.remove()
    assert seen == [13 + int(batch.acted.sum()) - 12]  # each prompt once, and no row's last token
    for row in range(len(batch)):
        ids = batch.tokens[row, : batch.length[row]]
        alone = logits(net, ids.tolist()).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        torch.testing.assert_close(shared[row][batch.acted[row]], alone[batch.prompt_length[row] - 1 :])


def test_micro_batches_keep_to_the_budget_and_ranks_get_equal_tokens():
    lengths = [5, 5, 30, 2, 2, 2, 8, 6]
    assert micro_batches(lengths, range(8), 16) == [slice(0, 2), slice(2, 3), slice(3, 7), slice(7, 8)]
    whole_groups = micro_batches([2] * 9, range(9), 8, groups=[0, 0, 0, 1, 1, 1, 1, 1, 2])
    assert whole_groups == [slice(0, 3), slice(3, 7), slice(7, 9)]  # the second is too large for any micro-batch
    assert balance(lengths, 2) == [range(3), range(3, 8)]
    assert sorted(map(len, balance([7], 3))) == [0, 0, 1]


@pytest.mark.parametrize(("idle", "learns"), [("0101", "1010"), ("1111", "1000"), ("1000", "1111"), ("1100", "0011")])
def test_the_metrics_know_which_rows_ran_with_gradients(idle, learns):
    batch = Rollouts.of([Episode([1], group, [2]) for group in range(4)], CPU)
    no_grad = torch.tensor([digit == "1" for digit in idle])
    ran = map_rows(lambda rows: torch.full([len(rows)], float(torch.is_grad_enabled())), batch, 100, no_grad)
    assert ran.tolist() == learning_rows(no_grad).tolist() == list(map(int, learns))
