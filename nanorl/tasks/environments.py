"""From --env, or from a class among --tools, to an environment for each episode."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from nanorl.collect import Question
from nanorl.data.cells import Row, lookup
from nanorl.data.columns import has_prompts
from nanorl.data.problems import Problem
from nanorl.data.reader import as_problems, gold_in, restyled_all
from nanorl.data.settings import TaskSettings
from nanorl.env import Dialogue, Env
from nanorl.pretrained import Tokenizer
from nanorl.pretrained.tokenizer import Prompt
from nanorl.support import guest
from nanorl.support.console import UserError, brief, note, printable
from nanorl.support.user_code import import_function, name_of
from nanorl.tasks.games import Game
from nanorl.tasks.guess import Guess
from nanorl.tasks.hosting import Host, Maker, Record
from nanorl.tools.functions import tool_class
from nanorl.tools.stateful import StatefulToolUse
from nanorl.tools.toolbox import Toolbox

FROM_A_SEED = Problem("", origin="the environment")  # without data, the seed alone makes each problem


def load_maker(settings: TaskSettings) -> Maker | None:
    spec, seconds = settings.env, settings.env_seconds
    if spec is None:
        with_state = tool_class(settings.tools)
        return Maker(name_of(with_state), with_state, seconds, has_tools=True) if with_state else None
    if settings.tools not in ((), ("none",)):
        raise UserError("give --env or --tools, and not both. An environment can call tools itself, in its step.")
    if settings.prompt_template:
        raise UserError("--prompt-template does nothing with --env, whose reset writes the prompt.")
    if spec == "guess":
        return Maker("guess", Guess, seconds, is_ours=True)
    if callable(spec):
        return Maker(name_of(spec), spec, seconds)
    source, _, name = spec.rpartition(":")
    if not source:
        raise UserError(f"--env {spec}: expected file.py:name or module:name, of a class or a function.")
    return Maker(name, import_function(source, name), seconds)


def pays(maker: Maker | None) -> bool:
    return maker is not None and (not maker.has_tools or hasattr(maker.make, "get_reward"))


def environment_reward(records: list[Record]) -> list[Any]:
    """The sum over an episode's turns, or what a class of tools says in the end."""
    return [record.total_reward() for record in records if record.total_reward]


def problems_of(rows: Sequence[Row], source: str, settings: TaskSettings) -> list[Problem]:
    """Each keeps its whole row, for `reset`. A class of tools may also be given prompts, as any model with tools is."""
    if settings.env is None and has_prompts(rows, settings):
        problems = as_problems(rows, source, settings, show=True)
    else:
        column = settings.answer_column or "answer"
        unposed = [Problem("", gold_in(lookup(row, column)), columns=row, origin=origin) for origin, row in rows]
        problems = restyled_all(unposed, settings)
    names = dict.fromkeys(name for _, row in rows for name in row)
    note(printable(f"reset gets each row of {source} ({len(rows):,} in all), with the columns {', '.join(names)}."))
    return [replace(problem, row=row) for problem, (_, row) in zip(problems, rows, strict=True)]


@dataclass
class Environments:
    maker: Maker
    tokenizer: Tokenizer
    settings: TaskSettings
    toolbox: Toolbox | None
    context: int | None = None  # the longest text that the model reads
    _latest: tuple[Question, Prompt] | None = None

    def make(self, question: Question, max_new_tokens: int) -> Env:
        def encode_prompt(prompt: Prompt) -> list[int]:
            return self._encode_prompt(prompt, question, max_new_tokens)

        if self.toolbox:
            return StatefulToolUse(Host(self.maker, question), encode_prompt, self.toolbox, max_new_tokens)
        return Dialogue(Game(self.maker, question), encode_prompt, self.tokenizer, self.settings)

    def close(self) -> None:
        self.maker.close_all()

    def questions(self, problems: Sequence[Problem], context: int, max_new_tokens: int) -> list[Question]:
        """With the seeds 0, 1, 2 ..., which training replaces. One trial `reset` shows mistakes before any slow work.

        Its prompt stands in for the others, in the estimate of memory.
        """
        self.context = context
        with guest.settings_kept(), closing(self):
            prompt = self.make(Question(problems[0], [], []), max_new_tokens).reset()
        return [Question(problem, prompt, [], seed=seed) for seed, problem in enumerate(problems)]

    def _encode_prompt(self, prompt: Prompt, question: Question, max_new_tokens: int) -> list[int]:
        name = self.maker.episode_name(question)
        if self._latest and self._latest[0] is question and self._latest[1] != prompt:
            raise UserError(
                f"{name}: reset gave {brief(self._latest[1])}, and then {brief(prompt)}. The episodes of a group are "
                "compared, so they need the same prompt. Take every random choice from the seed."
            )
        self._latest = question, prompt
        ids = self.tokenizer.encode_prompt(prompt, self.settings.raw) if prompt else []
        if not ids:
            raise UserError(f"{name}: there is no prompt. Return one from reset, or give --data with prompts.")
        if self.context and len(ids) + max_new_tokens > self.context:
            raise UserError(
                f"{name}: the prompt has {len(ids):,} tokens, and the model reads {self.context:,}, so "
                f"--max-new-tokens {max_new_tokens:,} does not fit."
            )
        return ids
