"""Lesson 01, implement. Check it with: python -m lessons check 01 implement"""

import torch
from torch import Tensor


def completion_logprob(logits: Tensor, tokens: Tensor, acted: Tensor) -> Tensor:
    """log pi(completion | prompt) of each row.

    logits: [rows, time, vocab]. logits[:, t] is the model's output after it has read tokens[:, t].
    tokens: [rows, time], a prompt, then its completion, then padding.
    acted:  [rows, time], True on the completion's tokens. It is never True at time 0.
    Returns [rows].
    """
    raise NotImplementedError
