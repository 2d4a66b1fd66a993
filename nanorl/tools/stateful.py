"""Tools with state, in the shape of TRL's `environment_factory`. Each episode has an object of its own."""

import copy
from collections.abc import Callable
from functools import partial

from nanorl.env import ToolUse
from nanorl.pretrained.tokenizer import Prompt
from nanorl.support.console import brief
from nanorl.tasks.hosting import Host
from nanorl.tasks.reward_arguments import accepted, own_copy
from nanorl.tools.functions import methods_of
from nanorl.tools.toolbox import Toolbox


class StatefulToolUse(ToolUse):
    def __init__(
        self, host: Host, encode_prompt: Callable[[Prompt], list[int]], toolbox: Toolbox, max_new_tokens: int
    ) -> None:
        super().__init__([], copy.copy(toolbox), max_new_tokens)
        self.host = host
        self.encode_prompt = encode_prompt
        self.record = host.record

    def reset(self) -> list[int]:
        """What the object's `reset` returns is added to the end of the row's prompt."""
        host, problem = self.host, self.host.question.problem
        instance = host.open()
        row = problem.row or {}
        if problem.prompt and not row:  # a built-in task has no file
            row = {"prompt": problem.prompt, "answer": problem.answer}
        added = host.call("reset", partial(instance.reset, **own_copy(accepted(instance.reset, row))))
        if not isinstance(added, str | None):
            raise host.error(
                f"reset must return text or None, and not {brief(added)}. For Gymnasium's shape, use --env"
            )

        methods = {name: host.in_its_thread(method) for name, method in methods_of(instance).items()}
        self.toolbox.tools = {**self.toolbox.tools, **methods}
        if hasattr(instance, "get_reward"):
            host.record.total_reward = partial(host.call, "get_reward", instance.get_reward)
        host.record.prompt = _extended(problem.prompt, added or "")
        return self.encode_prompt(host.record.prompt)


def _extended(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + text
    *earlier, last = prompt
    return [*earlier, last | {"content": last["content"] + text}]
