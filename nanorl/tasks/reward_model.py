"""A trained reward model, in the shape of a reward function."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanorl.data.problems import Problem
from nanorl.engine.batching import micro_batches
from nanorl.logprobs import sequence_scores
from nanorl.model import Transformer
from nanorl.pretrained import Chat, Pretrained, open_model
from nanorl.pretrained.chat import Message, Prompt, as_answer, as_messages
from nanorl.pretrained.tokenizer import THINK_TAGS
from nanorl.rollouts import Episode, Rollouts
from nanorl.support.console import UserError
from nanorl.tasks.demonstrations import Imitation, tokens_of
from nanorl.tasks.envs import TextEnv


def open_reward_model(name: str, flag: str) -> Pretrained:
    source = open_model(name, may_score=True)
    if not source.arch.scalar_head:
        raise UserError(f"{flag} {name} is a language model, not a reward model. Train one from it with --algo reward.")
    return source


class RewardModel:
    """It is given text, and tokenizes that itself, so its tokenizer need not be the policy's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.source = open_reward_model(name, "--reward")
        self.chat = replace(_tokenizer_of(self.source), raw=self.source.raw)
        self.unfinished_score, self.micro_batch_tokens = -1.0, 4096
        self.model: Transformer | None = None  # each rank has a whole one, once the device is known

    def __call__(
        self,
        prompts: list[Prompt],
        completions: list[Any],
        finished: list[bool],
        envs: Sequence[TextEnv] = (),
        episodes: Sequence[Episode] = (),
    ) -> list[float]:
        """It learned from whole answers, so its opinion of a cut-off one means nothing: those get a fixed score."""
        problems = [env.problem for env in envs] or [Problem("")] * len(prompts)
        if envs and self.source.sft_tokens:  # it has read several turns as messages, whatever form their prompt had
            completions = [envs[row].messages(episodes[row]) or completions[row] for row in range(len(envs))]
        rows = [row for row, ended in enumerate(finished) if ended]
        ids = [self._encode(replace(problems[row], prompt=prompts[row]), completions[row]) for row in rows]
        longest, context = max(map(len, ids), default=0), self.source.arch.context
        if longest > context:
            raise ValueError(f"a text has {longest:,} tokens, and it reads {context:,}. Lower --max-new-tokens")
        scores = dict(zip(rows, self._score(ids, [prompts[row] for row in rows]), strict=True))
        return [scores.get(row, self.unfinished_score) for row in range(len(prompts))]

    def _encode(self, problem: Problem, completion: str | list[Message]) -> list[int]:
        """As in its training. One that we have not trained in this way reads the prompt and the last message, whole."""
        answers = [as_answer(completion)] if isinstance(completion, str) else completion
        chat, asked = self.chat, as_messages(problem.prompt)
        if self.source.sft_tokens:
            return tokens_of(Imitation(chat).scored(replace(problem, conversation=asked + answers, raw=False)))
        last = answers[-1]["content"]
        if chat.uses_template:
            return chat.encode_chat([*asked, as_answer(last)], answer_follows=False)
        text = problem.prompt if isinstance(problem.prompt, str) else "".join(m["content"] + "\n\n" for m in asked)
        return chat.backend_for(last).encode(text + last).ids + chat.stop_ids[:1]

    @torch.no_grad()
    def _score(self, texts: list[list[int]], prompts: Sequence[Prompt]) -> list[float]:
        assert self.model
        episodes: list[Episode] = []
        for _, group in itertools.groupby(zip(prompts, texts, strict=True), key=lambda row: row[0]):
            rows, number = [ids for _, ids in group], len(episodes)
            shared = shared_length(rows)
            episodes += [Episode(ids[:shared], number, ids[shared:], [0.0] * (len(ids) - shared)) for ids in rows]
        scores: list[Tensor] = [
            sequence_scores(self.model, Rollouts.of(episodes[cut], self.model.norm.weight.device))
            for cut in micro_batches(list(map(len, texts)), range(len(texts)), self.micro_batch_tokens)
        ]
        return [score for part in scores for score in part.tolist()]


def _tokenizer_of(model: Pretrained) -> Chat:
    """A stored reward model must keep its scores, so one without `sft_tokens` keeps the tokens that it has had."""
    if model.sft_tokens:
        return model.tokenizer
    chat = Chat.read(model.tokenizer_folder, model.folder, follow_config=model.sft_tokens is None)
    return replace(chat, framing=frozenset(chat.special_ids) - THINK_TAGS, trust_template=True)


def shared_length(texts: Sequence[list[int]]) -> int:
    """How many tokens they all begin with, which are then computed once. Each keeps at least one of its own."""
    columns = list(zip(*texts, strict=False))
    return next((i for i, column in enumerate(columns) if len(set(column)) > 1), len(columns) - 1)
