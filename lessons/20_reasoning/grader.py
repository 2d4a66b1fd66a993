"""The checks of lesson 20. Reading them would spoil the exercises."""

from dataclasses import replace

import torch

from lessons.grading import Slip, Work, expect, random_batch, weighed
from nanorl.losses.reinforce import centred


def implement_voting(work: Work) -> None:
    """The most common answer wins, a tie is drawn by lot, and a missing answer has no vote."""
    # In each row the right answer is 0. The digits are then renamed at random.
    votes = [[0, 0, 0, 0, 1, 2], [0, 0, 1, 2, 3, 4], [0, 1, 1, 2, 3, 4], [0, 0, 1, 1, 2, 2], [0, 0, 1, -1, -1, -1]]
    order, names = torch.randperm(5), torch.cat([torch.randperm(10), torch.tensor([-1])])
    answers, gold = names[torch.tensor(votes)][order][:, torch.randperm(6)], names[0].repeat(5)
    results = {
        "That is pass@k. A vote cannot look at the right answer.": [1.0, 1, 1, 1, 1],
        "The winner needs only more votes than any other answer. It does not need half of them.": [1.0, 0, 0, 0, 0],
        Slip("A tie is counted as a win. Share it between the tied answers."): [1.0, 1, 0, 1, 1],
        Slip("A tie is counted as a loss. Share it between the tied answers."): [1.0, 1, 0, 0, 1],
        Slip("The completions without an answer have won a vote."): [1.0, 1, 0, 1 / 3, 0],
    }
    mistakes = {hint: torch.tensor(result)[order] for hint, result in results.items()}
    want = torch.tensor([1, 1, 0, 1 / 3, 1])[order]
    expect(work.vote_accuracy(answers, gold), want, "Count each answer's votes, and find the largest count.", mistakes)
    nobody = work.vote_accuracy(torch.full([2, 6], -1), gold[:2])
    expect(nobody, torch.zeros(2), Slip("Where nobody voted, the vote cannot be right."))


def implement_steps(work: Work) -> None:
    """A step is judged by the total that was written before it."""
    digits = torch.randint(1, 10, (20, 6))
    is_slip = torch.rand(20, 6) < 0.25
    is_slip[0] = torch.eye(6)[0].bool()
    totals = (digits + is_slip * torch.randint(1, 10, (20, 6))).cumsum(-1) % 10  # the model goes on from its slips
    want = (~is_slip).float()
    is_true_total = (totals == digits.cumsum(-1) % 10).float()
    mistakes = {
        "This compares with the true totals, so one slip also costs every later step.": is_true_total,
        Slip("The first step starts from a total of 0, and not from the row's last total."): (
            (totals.roll(1, -1) + digits) % 10 == totals
        ).float(),
    }
    expect(work.process_rewards(digits, totals), want, "Shift the totals by one, and keep the last digit.", mistakes)


def find_padding(work: Work) -> None:
    """Only the tokens that the policy wrote are charged for."""
    thoughts, price = torch.randperm(7), 0.05 + float(torch.rand(())) / 10
    completions, right = (torch.arange(6) == thoughts[:, None]).long(), (torch.rand(7) < 0.5).float()
    mistakes = {
        "Print a batch. What fills a row after its EOS token?": right - price * (completions == 0).sum(-1),
        Slip("A row that was cut off has no EOS token, and must pay for all its tokens."): right
        - price * (thoughts % 6),
        Slip("The EOS token is not a THINK token."): right - price * (thoughts + 1).clamp(max=6),
    }
    hint = "The reward is `right`, minus the price of the THINK tokens before the EOS token."
    expect(work.rewards(completions, right, price), right - price * thoughts, hint, mistakes)


def extend_price(work: Work) -> None:
    """A token costs more in a group that is more often right."""
    batch = random_batch(7, 6)
    score = (torch.arange(6) < torch.randperm(7)[:, None]).double()  # from no right completion to six
    batch = replace(batch, score=score.flatten())
    cost, solved = work.PRICE * batch.by_group(batch.acted.sum(-1)), score.mean(-1, keepdim=True)
    rewards = {
        "Every group pays the same price here. Multiply it by the group's mean score.": score - cost,
        "This uses the completion's own score. Use the mean score of its group.": score - score * cost,
        Slip("This uses the mean score of the whole batch. Take each group's own."): score - score.mean() * cost,
    }
    mistakes = {hint: batch.per_token(centred(reward)) for hint, reward in rewards.items()}
    mistakes[Slip("These are the rewards. Subtract each group's mean.")] = batch.per_token(score - solved * cost)
    want = batch.per_token(centred(score - solved * cost))
    expect(weighed(work.ALGORITHM, batch).advantage, want, "Charge for the tokens, and then centre.", mistakes)
