"""`generate(respond=...)`, the first release's form of an environment, as an `Env`.

After every token, `respond(episode)` returns None, or a Future of the tokens of a reply. An empty reply ends the
episode. It is shown the `Episode` itself, which an `Env` never sees.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from nanorl.env import Env, OneTurn, Step
from nanorl.rollouts import Episode

Respond = Callable[[Episode], Future[list[int]] | None]


def with_replies(groups: list[list[OneTurn]], respond: Respond, max_new_tokens: int) -> list[list[Env]]:
    return [[Responding(question, respond, max_new_tokens) for question in group] for group in groups]


class Responding(OneTurn):
    """Only the scheduler can play this: it sets `episode`, and waits for the Future that `step` returns."""

    episode: Episode

    def __init__(self, question: OneTurn, respond: Respond, max_new_tokens: int) -> None:
        super().__init__(question.prompt, question.stop_ids)
        self.respond = respond
        self.max_new_tokens = max_new_tokens
        self.reply: Future[list[int]] | None = None

    def ends_turn(self, action: list[int]) -> bool:
        self.reply = self.respond(self.episode)
        return self.reply is not None or super().ends_turn(action)

    def step(self, action: list[int]) -> Any:
        if self.reply is None:
            return Step(terminated=True)
        if len(self.episode.completion) >= self.max_new_tokens:
            return Step(truncated=True)
        step: Future[Step] = Future()

        def pass_on(reply: Future[list[int]]) -> None:
            if reply.exception():
                step.set_exception(reply.exception())
            else:
                step.set_result(Step(observation=list(reply.result()), truncated=not reply.result()))

        self.reply.add_done_callback(pass_on)
        return step
