"""From settings and problems to a Collector and its questions. Training, sampling and the Python API all do this."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch

from nanorl.collect import TRAINING_SEEDS, Collector, Question
from nanorl.data.escapes import warn_of_lost_backslashes
from nanorl.data.problems import Problem
from nanorl.data.settings import TaskSettings
from nanorl.losses import Algorithm
from nanorl.model import Architecture
from nanorl.pretrained import Tokenizer
from nanorl.run import hardware, memory
from nanorl.sampler import Sampling
from nanorl.support.console import UserError, flag, warn
from nanorl.tasks.environments import FROM_A_SEED, Environments, load_maker
from nanorl.tasks.preferences import encode_pairs
from nanorl.tasks.questions import encode
from nanorl.tasks.rewards import reward_models
from nanorl.tasks.scoring import Scorer
from nanorl.tools.functions import Tools
from nanorl.tools.toolbox import Toolbox


def make_collector(
    tokenizer: Tokenizer, settings: TaskSettings, scorer: Scorer, tools: Tools, sampling: Sampling
) -> Collector:
    tokenizer = copy.copy(tokenizer)  # the model's own may serve other settings later
    toolbox = prepare(tokenizer, settings, tools)
    maker = load_maker(settings)
    environments = Environments(maker, tokenizer, settings, toolbox) if maker else None
    sampling = replace(sampling, workers=settings.env_workers if settings.env else settings.tool_workers)
    return Collector(tokenizer, scorer, sampling, toolbox, environments=environments)


def prepare(tokenizer: Tokenizer, settings: TaskSettings, tools: Tools) -> Toolbox | None:
    """Give the tokenizer what every prompt is to have: the system prompt, the chat arguments and the tools."""
    tokenizer.system = settings.system_prompt
    tokenizer.chat_arguments = settings.chat_arguments()
    for name in ("system_prompt", "prompt_template", "chat_arg"):
        warn_of_lost_backslashes([(flag(name), getattr(settings, name))])
    for name in tokenizer.chat_arguments:
        if settings.raw or not tokenizer.template_mentions(name):
            warn(f"--chat-arg {name} does nothing: no chat template that is in use reads it.")
    return Toolbox(tools, tokenizer, settings) if tools else None


def is_raw(settings: TaskSettings, algorithm: Algorithm, problems: Sequence[Problem]) -> bool:
    """No chat template: by the flag, or because the prompts of pairs were cut from whole texts."""
    return settings.raw or (algorithm.source == "pairs" and all(problem.raw for problem in problems))


def make_questions(
    problems: Sequence[Problem],
    collector: Collector,
    arch: Architecture,
    algorithm: Algorithm | None = None,
    *,
    raw: bool,
    max_prompt_tokens: int,
    all_turns: bool = False,
    name: str = "rows",
) -> list[Question]:
    """With the completions that the `algorithm` takes from the data. Rows that are too long are skipped."""
    tokenizer, new_tokens = collector.tokenizer, collector.sampling.max_new_tokens
    if new_tokens >= arch.context:
        raise UserError(f"--max-new-tokens {new_tokens} leaves no room for a prompt: the model reads {arch.context}.")
    if collector.environments:
        if algorithm and algorithm.source != "samples":
            raise UserError("an environment needs an algorithm that samples, such as grpo. This one learns from data.")
        return collector.environments.questions(problems, arch.context, new_tokens)
    limit = min(max_prompt_tokens, arch.context - new_tokens)
    if algorithm and algorithm.source == "pairs":
        questions = encode_pairs(
            problems,
            tokenizer,
            raw=raw,
            limit=limit,
            completion_limit=new_tokens,
            for_policy=not algorithm.scalar_head,
            name=name,
        )
        return within_vocabulary(questions, tokenizer, arch)
    imitates = algorithm is not None and algorithm.source == "demonstrations"
    if all_turns and not imitates:
        warn("--all-turns does nothing here: it is for SFT.")
    questions = encode(
        problems,
        tokenizer,
        raw=raw,
        limit=limit,
        demonstration_limit=new_tokens if imitates else 0,
        toolbox=collector.toolbox,
        all_turns=all_turns,
        name=name,
    )
    return within_vocabulary(questions, tokenizer, arch)


def within_vocabulary(questions: list[Question], tokenizer: Tokenizer, arch: Architecture) -> list[Question]:
    """A token may have been added to the tokenizer, and not to the model."""
    for question in questions:
        highest = max([*question.prompt, *question.demonstration, *(question.rejected or [])])
        if highest >= arch.vocab:
            raise UserError(
                f"{question.problem.place} has the token {tokenizer.decode([highest], special=True)!r}, but the model "
                "has no embedding for it. Add one with resize_token_embeddings in transformers."
            )
    return questions


def limit_rows(
    collector: Collector,
    questions: Sequence[Question],
    arch: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    sampler_rows: int | None = None,
) -> None:
    """Set how many rows are sampled at once: `sampler_rows`, or as many as fit."""
    longest = max(len(question.prompt) for question in questions)
    new_tokens = collector.sampling.max_new_tokens
    rows = sampler_rows or memory.rows_that_fit(arch, longest, new_tokens, dtype.itemsize, device)
    collector.sampling = replace(collector.sampling, max_rows=rows)


def load_reward_models(
    scorer: Scorer, dtype: str, device: torch.device, unfinished_score: float, micro_batch_tokens: int = 4096
) -> int:
    """Those among the rewards, each in the dtype that suits it. Returns the bytes that they take."""
    taken = 0
    for judge in reward_models(scorer.rewards):
        chosen = hardware.choose_dtype(dtype, judge.source, device)
        judge.model = judge.source.load(chosen, device)
        judge.unfinished_score = unfinished_score
        judge.micro_batch_tokens = micro_batch_tokens
        taken += chosen.itemsize * memory.parameter_count(judge.source.arch)
    return taken


def some_of(problems: list[Problem], count: int, with_copies: bool = False) -> list[Problem]:
    """The same rows for every run, and not just the first: a file may be sorted.

    They are part of a saved run's fingerprint, so this choice must never change. `with_copies` widens it to `count`
    distinct problems, each with all the rows that repeat it.
    """
    if problems == [FROM_A_SEED]:  # each copy gets its own seed
        return problems * min(count, TRAINING_SEEDS.start)
    if len(problems) <= count:
        return problems
    random = Random("evaluate")
    chosen = random.sample(problems, count)
    if not with_copies:
        return chosen
    copies: dict[tuple[str, str | None], list[Problem]] = {}
    for problem in chosen + random.sample(problems, len(problems)):
        if len(copies) < count:
            copies[problem.key, problem.answer] = []
    for problem in problems:
        if (problem.key, problem.answer) in copies:
            copies[problem.key, problem.answer].append(problem)
    return [problem for rows in copies.values() for problem in rows]
