"""Solutions to lesson 01. Each function takes the place of the one with its name."""

import torch
from torch import Tensor


def completion_logprob(logits: Tensor, tokens: Tensor, acted: Tensor) -> Tensor:
    logp = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return logp.where(acted[:, 1:], 0.0).sum(-1)


def pad(examples: list[tuple[list[int], list[int]]], stop: int) -> tuple[Tensor, Tensor]:
    """The bug: the stop token doubles as padding, so a mask made from ids hid the real one. Lengths know better."""
    time = max(len(prompt + answer) for prompt, answer in examples)
    tokens = torch.tensor([(prompt + answer + [stop] * time)[:time] for prompt, answer in examples])
    in_prompt = torch.arange(time) < torch.tensor([len(prompt) for prompt, _ in examples])[:, None]
    in_text = torch.arange(time) < torch.tensor([len(prompt + answer) for prompt, answer in examples])[:, None]
    return tokens, ~in_prompt & in_text


def dft_loss(logp: Tensor) -> Tensor:
    return -logp.detach().exp() * logp
