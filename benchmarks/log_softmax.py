"""Log-probs and entropy, forward and backward, in chunks and the naive way: `python benchmarks/log_softmax.py`.

The output matrix is Qwen2.5-0.5B's, 151,936 x 896. Memory is the peak above the inputs, and includes their gradients.
"""

import torch
from torch import Tensor
from turns import CPU, DTYPE, Turn, conclude, flags, take_turns

from nanorl.engine.chunked_logits import project
from nanorl.run import hardware

VOCAB, WIDTH = 151_936, 896


def naive(hidden: Tensor, weight: Tensor, chosen: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logp = ((hidden @ weight.T).float() / temperature).log_softmax(-1)
    return logp.gather(-1, chosen[:, None])[:, 0], -(logp.exp() * logp).sum(-1)


SIDES = {"naive": (naive, 2048), "chunked": (project, 2048), "chunked, 4 times the tokens": (project, 8192)}


def main() -> None:
    given = flags(__doc__).parse_args()
    if given.side:
        function, tokens = SIDES[given.side]
        tokens //= 256 if given.small else 1
        hidden, weight = (torch.randn(n, WIDTH, dtype=DTYPE).mul_(0.3).requires_grad_() for n in (tokens, VOCAB))
        chosen, turn = torch.randint(VOCAB, (tokens,)), Turn()
        turn.memory_before = hardware.peak_memory(CPU) or 0

        def both_passes() -> int:
            logp, entropy = function(hidden, weight, chosen, 0.7)
            torch.autograd.grad((logp + entropy).sum(), (hidden, weight))
            return tokens

        return turn.repeat(both_passes)
    plain, chunked = take_turns([*SIDES][:2], given.rounds).values()
    (long,) = take_turns([*SIDES][2:], 1).values()
    ratios = {
        "memory": chunked["peak_memory_gb"] / plain["peak_memory_gb"],
        "time": chunked["seconds"] / plain["seconds"],
        "memory_growth": long["peak_memory_gb"] / chunked["peak_memory_gb"],
    }
    words = "{:.2f} of the naive memory and {:.2f} of its time; 4 times the tokens take {:.2f} times the memory"
    sides = dict(zip(SIDES, (plain, chunked, long), strict=True))
    conclude(words.format(*ratios.values()), ratios | {"sides": sides}, given.json)


if __name__ == "__main__":
    main()
