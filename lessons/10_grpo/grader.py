"""The checks of lesson 10. Reading them would spoil the exercises."""

from dataclasses import replace

import torch

from lessons.grading import Hint, Work, expect, random_batch, slope, weighed
from nanorl import Hyperparameters
from nanorl.losses import grpo, ppo, reinforce

KINDS = {"sequence": grpo.sequence_mean, "token": ppo.token_mean, "constant": grpo.constant_mean}


def implement_kinds(work: Work) -> None:
    """Each kind divides by what its paper divides by."""
    batch, hp = random_batch(), Hyperparameters(max_new_tokens=11)
    mask, weights = batch.mask, {kind: weigh(batch, hp) for kind, weigh in KINDS.items()}
    for kind, want in weights.items():
        mistakes = {f'For "{kind}", these are the weights of "{other}".': wrong for other, wrong in weights.items()}
        mistakes |= {
            "The padded width depends on the longest row, so it is no constant.": mask / mask.numel(),
            "The rows are added up here. They should be averaged.": want * len(batch),
        }
        expect(work.loss_weights(mask, kind, 11), want, f'Check "{kind}" against the lesson\'s table.', mistakes)


def implement_empty_rows(work: Work) -> None:
    """A row with no tokens changes nothing, and a batch with none gives zeros."""
    batch, hp = random_batch(), Hyperparameters(max_new_tokens=11)
    batch = replace(batch, ignored=torch.arange(len(batch)) % 4 == 0)
    for kind, weigh in KINDS.items():
        mistakes = {"The empty rows are counted, and water the others down.": weigh(batch, hp) * 3 / 4}
        expect(work.loss_weights(batch.mask, kind, 11), weigh(batch, hp), f'"{kind}" fails. Look for 0 / 0.', mistakes)
        expect(work.loss_weights(batch.mask & False, kind, 11), batch.weight, f'"{kind}" fails. Look for 0 / 0.')


def find_ties(work: Work) -> None:
    """A tied group has no advantage, and any other has the usual one."""
    if work.advantages(-torch.rand(200, 1).repeat(1, 12)).count_nonzero():
        raise Hint(
            "Print each part of the formula to ten digits. A larger epsilon only shrinks it, and Adam scales it back."
        )
    reward = torch.randn(4, 12) * torch.tensor([1, 1e-3, 30, 0])[:, None]
    hint = "Ties are fine now, but a group whose rewards really differ, even by 0.001, must keep its advantages."
    expect(work.advantages(reward), grpo.group_advantages(reward, eps=1e-8), hint, tolerance=1e-2)
    logp, advantage = torch.randn(4, 3).requires_grad_(), torch.randn(4)
    want = -advantage[:, None].expand(4, 3) / 12
    expect(slope(work.grpo_loss(logp, advantage), logp), want, "grpo_loss was right as it came.")


def extend_batch_std(work: Work) -> None:
    """It points the way Dr. GRPO does, whatever the rewards' unit."""
    batch = random_batch(16, 8)
    reward = batch.by_group(batch.score) * torch.linspace(0.1, 3, 16)[:, None] + 3 * torch.randn(16, 1)
    batch, centred = replace(batch, score=reward.flatten()), reinforce.centred(reward)
    mistakes = {
        "That is GRPO, with a divisor for each group.": batch.per_token(grpo.group_advantages(reward)),
        "The mean should still be the group's.": batch.per_token((reward - reward.mean()) / reward.std()),
        "Take the spread of the rewards themselves, before centring.": batch.per_token(centred / centred.std()),
    }
    got, hint = weighed(work.ALGORITHM, batch).advantage, "There is one divisor for the whole batch."
    expect(got, batch.per_token(centred / reward.std()), hint, mistakes, tolerance=1e-2)
    for value in torch.rand(20).tolist():
        tied = replace(batch, score=torch.full([128], value))
        if weighed(work.ALGORITHM, tied).advantage.count_nonzero():
            raise Hint("When every reward of the batch is the same, the advantages must be exactly 0.")
