"""nanorl sample --chat: a conversation in the terminal. Each turn is an ordinary problem, with a history."""

import io
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nanorl.data.problems import Problem, Split
from nanorl.data.reader import restyled
from nanorl.pretrained.chat import Message, as_answer, as_messages
from nanorl.rollouts import Episode
from nanorl.run.assembly import Assembly, assemble
from nanorl.run.policy import GenerateSettings
from nanorl.support.console import UserError, note
from nanorl.tools.functions import Call


@dataclass
class Conversation:
    base: Assembly  # of a stand-in question. It has the model's template, system prompt and tools.
    settings: GenerateSettings
    answer: Callable[[Assembly, int], Episode]  # samples with this seed, and prints the answer
    turns: list[list[Message]] = field(default_factory=list)  # each is a question, and all that answered it

    def hold(self, first: str) -> None:
        """Until the input ends. A person can go on after a failed turn, but a script would not notice one."""
        in_terminal = sys.stdin.isatty()
        if not self.base.task.rules.chat.uses_template:
            note("no chat template is in use, so the model reads each line alone, without the earlier turns.")
        if in_terminal:
            note("Ctrl-D ends the conversation, and Ctrl-C stops an answer.")
        lines = itertools.chain([first], _lines(">>> " if in_terminal else ""))
        for number, line in enumerate(line for line in lines if line.strip()):
            try:
                self._ask(line, self.settings.seed + number)  # so a repeated question may get another answer
            except (KeyboardInterrupt, UserError) as error:
                if not in_terminal:
                    raise
                note(f"error: {error}" if isinstance(error, UserError) else "\nstopped. This turn is forgotten.")

    def _ask(self, line: str, seed: int) -> None:
        question = restyled(Problem(line), self.settings)
        kept = self._turns_that_fit(question)
        assembly = assemble(
            replace(self.base.work, split=Split([_after(kept, question)], [])),
            self.base.pretrained,
            self.base.device,
            self.settings.sampling(),
            dtype=self.base.dtype,
            max_prompt_tokens=None,
            sampler_rows=self.settings.sampler_rows,
        )
        rules = assembly.task.rules
        if len(kept) < len(self.turns):
            note(f"the model reads {rules.context:,} tokens, so it sees only {len(kept)} of the earlier turns.")
        episode = self.answer(assembly, seed)
        if not episode.finished:
            limit = f"--max-new-tokens {rules.max_new_tokens}" + (" or --max-turns" if rules.toolbox else "")
            note(f"the answer was cut off by {limit}.")
        if rules.chat.uses_template:
            calls = [Call(**call) for call in episode.log.get("calls", [])]
            with_calls = rules.toolbox.messages(episode, calls) if rules.toolbox and calls else None
            self.turns = [*kept, as_messages(question.prompt) + (with_calls or [as_answer(episode.log["completion"])])]

    def _turns_that_fit(self, question: Problem) -> list[list[Message]]:
        """The newest turns that leave room for an answer. The system prompt is in no turn, so it always stays."""
        rules, turns = self.base.task.rules, self.turns
        room = self.settings.max_new_tokens or min(rules.max_new_tokens, rules.context // 2)
        while turns:
            prompt = rules.chat.encode_prompt(_after(turns, question).after_history(question.prompt))
            if len(prompt) + room <= rules.context:
                break
            turns = turns[1:]
        return turns


def _after(turns: list[list[Message]], question: Problem) -> Problem:
    return replace(question, history=[message for turn in turns for message in turn])


def _lines(prompt: str) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if prompt:
        with suppress(ImportError):  # Windows lacks it, and its console edits lines by itself
            import readline  # noqa: F401  (with it, `input` knows the arrow keys)
    with suppress(EOFError):
        while True:
            yield input(prompt).removeprefix("\ufeff")  # a piped file may start with a byte order mark
    if prompt:
        print()  # Ctrl-D leaves the cursor after the prompt
