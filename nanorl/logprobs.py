"""What a model says about the tokens of a batch: their log-probs and entropy, a critic's values, or a reward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from nanorl.engine import attention, chunked_logits
from nanorl.model import Transformer, precise
from nanorl.packing import Packing
from nanorl.rollouts import Rollouts
from nanorl.support.console import UserError


def project(hidden: Tensor, weight: Tensor, chosen: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """From hidden states [n, width] to the log-prob of each `chosen` token [n], and the entropy of each choice."""
    if len(hidden) * len(weight) > chunked_logits.CHUNK_LOGITS:  # too many logits to hold at once
        return chunked_logits.project(hidden, weight, chosen, temperature)
    logits = precise(hidden @ weight.T)  # [n, vocab]
    logp = (logits / temperature).log_softmax(-1)
    entropy = -(logp.exp() * logp.clamp(min=-1e4)).sum(-1)  # without the clamp, 0 * -inf would be NaN
    return logp.gather(-1, chosen[:, None])[:, 0].clone(), entropy  # FSDP must not be given a view


def token_logprobs(model: Transformer, batch: Rollouts, temperature: float | None = None) -> tuple[Tensor, Tensor]:
    """log pi(token t | the tokens before it), and the entropy of that choice. 0 where the policy did not act."""
    temperature = temperature or batch.temperature  # by default, the one at which the batch was sampled
    if temperature is None:
        raise UserError("the rows of this batch were sampled at different temperatures. Give token_logprobs one.")
    logp, entropy = _at_parents(model, batch, partial(project, temperature=temperature))
    return logp, entropy  # [rows, time] each


def token_values(critic: Transformer, batch: Rollouts) -> Tensor:  # [rows, time]
    """The critic's estimate of the reward to come. It is made before token t is chosen, so it does not see it."""
    shift = critic.arch.score_shift
    return _at_parents(critic, batch, lambda hidden, weight, _: [_scalar_head(hidden, weight) - shift])[0]


def sequence_scores(reward_model: Transformer, batch: Rollouts) -> Tensor:  # [rows]
    """r(prompt, completion), read at each row's last token, which is the only one that has seen the whole text."""
    packing = Packing(batch, batch.length)
    last = packing.index.gather(1, batch.length[:, None] - 1)[:, 0]
    attend = attention.without_padding(packing, reward_model.arch.width)
    scores = reward_model(packing.tokens, packing.positions, attend, _scalar_head)  # [tokens]
    return scores[last] - reward_model.arch.score_shift


def _at_parents(model: Transformer, batch: Rollouts, read: Callable[[Tensor, Tensor, Tensor], Any]) -> list[Tensor]:
    """The only shift by one in the library: token t was chosen from the hidden state of token t - 1, its parent.

    `read(hidden, output_matrix, chosen)` turns those hidden states into results. It runs inside the model, because
    only there does FSDP hold the whole output matrix.
    """
    packing = Packing(batch, batch.length - 1)  # a row's last token is nobody's parent
    row, time = batch.acted.nonzero(as_tuple=True)
    # Rows that chose the same token after the same prefix made one choice. It is read once.
    parents, base = packing.index[row, time - 1], batch.tokens.max() + 1
    choices, choice_of_action = (base * parents + batch.tokens[row, time]).unique(return_inverse=True)
    attend = attention.without_padding(packing, model.arch.width)  # equal to packing.attend

    def read_parents(hidden: Tensor, weight: Tensor) -> Any:
        return read(hidden.index_select(0, choices // base), weight, choices % base)

    results = model(packing.tokens, packing.positions, attend, read_parents)
    return [_to_rows(per_choice.index_select(0, choice_of_action), batch) for per_choice in results]


def _scalar_head(hidden: Tensor, weight: Tensor) -> Tensor:  # [n, width], [1, width] -> [n]
    return (precise(hidden) * precise(weight)).sum(-1)


def _to_rows(per_action: Tensor, batch: Rollouts) -> Tensor:  # [actions] -> [rows, time]
    return per_action.new_zeros(batch.acted.shape).masked_scatter(batch.acted, per_action)
