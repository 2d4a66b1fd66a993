"""Tools with state, in the shape of TRL's `environment_factory`. Each episode has an object of its own."""

import copy
from collections.abc import Callable
from typing import Any

from nanorl.collect import Question
from nanorl.env import ToolUse
from nanorl.pretrained.tokenizer import Prompt
from nanorl.support import guest
from nanorl.support.console import UserError, brief
from nanorl.support.user_code import awaited, describe
from nanorl.tasks.hosting import Maker, Record
from nanorl.tasks.reward_arguments import accepted, own_copy
from nanorl.tools.functions import methods_of
from nanorl.tools.toolbox import Toolbox


class StatefulToolUse(ToolUse):
    record: Record

    def __init__(
        self,
        maker: Maker,
        question: Question,
        encode_prompt: Callable[[Prompt], list[int]],
        toolbox: Toolbox,
        max_new_tokens: int,
    ) -> None:
        super().__init__([], copy.copy(toolbox), max_new_tokens)
        self.maker = maker
        self.question = question
        self.encode_prompt = encode_prompt
        self.record = Record(question.seed)

    def reset(self) -> list[int]:
        """What the object's `reset` returns is added to the end of the row's prompt."""
        name = self.maker.episode_name(self.question)
        try:
            added = guest.call(name, self._make_and_reset)
        except guest.Failed as failure:
            raise UserError(f"{name}: reset raised {describe(failure.error)}.") from failure.error
        if not isinstance(added, str | None):
            raise UserError(f"{name}: reset must return text or None, and not {brief(added)}.")
        self.toolbox.tools = {**self.toolbox.tools, **methods_of(self.record.instance)}

        prompt = self.question.problem.prompt
        if isinstance(prompt, str):
            self.record.prompt = prompt + (added or "")
        else:
            self.record.prompt = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + (added or "")}]
        return self.encode_prompt(self.record.prompt)

    def _make_and_reset(self) -> Any:
        problem = self.question.problem
        row = problem.row or {}
        if problem.prompt and not row:  # a built-in task has no file
            row = {"prompt": problem.prompt, "answer": problem.answer}
        instance = self.record.instance = self.maker.instance(self.question.seed)
        return awaited(instance.reset(**own_copy(accepted(instance.reset, row))))
