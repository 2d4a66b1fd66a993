"""Drawing one token, and the episode in progress that it is added to. sampler.py has the loops around this."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random

import torch
from torch import Tensor

from nanorl.env import Env, Step
from nanorl.model import precise
from nanorl.rollouts import Episode


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int  # the limit on a whole completion, observations included
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    # These three are for engine/scheduler.py. They change no token.
    max_rows: int = 256  # rows in the KV cache at once
    workers: int = 8  # slow environments that step at once
    on_token: Callable[[Episode], None] | None = None  # for streaming

    def greedy(self) -> "Sampling":
        return replace(self, temperature=0)


def draw(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0
) -> tuple[Tensor, Tensor]:
    """One token for each row of logits [rows, vocab], and its log-prob before top-k and top-p."""
    logp = (precise(logits) / (temperature or 1.0)).log_softmax(-1)
    if temperature == 0:
        token = logp.argmax(-1, keepdim=True)
    else:
        p = logp.exp()
        if top_k or top_p < 1:
            ranked, order = p.sort(dim=-1, descending=True, stable=True)
            if top_k:
                ranked[:, top_k:] = 0
            mass_before = ranked.cumsum(-1) - ranked
            ranked.masked_fill_(mass_before >= top_p * ranked.sum(-1, keepdim=True), 0)
            p = p.scatter(-1, order, ranked)
        # Lay the probabilities end to end, and see which one a uniform number in (0, 1] lands in.
        edges = p.cumsum(-1)
        landing = uniform[:, None] * edges[:, -1:]
        token = torch.searchsorted(edges, landing).clamp(max=p.shape[-1] - 1)
    return token[:, 0], logp.gather(-1, token)[:, 0]


@dataclass
class Row:
    """An episode in progress."""

    env: Env
    episode: Episode
    random: Random  # each row has its own, so its text does not depend on its neighbours or on its rank
    action: list[int] = field(default_factory=list)  # the tokens of the current turn
    turn_ended: bool = False
    done: bool = False

    def act(self, token: int, logp: float) -> None:
        self.episode.append_action(token, logp)
        self.action.append(token)
        self.turn_ended = self.env.ends_turn(self.action)

    def end_turn(self, step: Step) -> None:
        if step.reward is not None:
            self.episode.append_reward(step.reward)
        self.episode.finished = step.terminated
        self.episode.truncated = step.truncated and not step.terminated
        self.done = step.terminated or step.truncated
        self.action, self.turn_ended = [], False

    def tokens_left(self, sampling: Sampling) -> int:
        return min(sampling.max_new_tokens, self.env.max_new_tokens) - len(self.episode.completion)
