"""What SFT imitates: which messages of a conversation are trained, and their tokens."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nanorl.data.cells import strings_in
from nanorl.data.messages import holds_prompt, last_question
from nanorl.data.problems import Problem
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message, Prompt, as_messages
from nanorl.rollouts import Episode
from nanorl.support.console import UserError, brief
from nanorl.tools.formats import Piece
from nanorl.tools.toolbox import Toolbox

# Fields in which data sets say whether to train on a message -> the value that says yes. Of several, the last counts.
_MARKS = {"label": 1, "masked": 0, "weight": 1, "train": 1, "training": 1, "trainable": 1, "loss": 1, "loss_mask": 1}


class Posed(NamedTuple):
    """A problem in one model's tokens."""

    problem: Problem
    prompt: list[int]
    given: tuple[Episode, ...] = ()  # the data's own episodes: a demonstration, or a pair


def given_episode(problem: Problem, prompt: list[int], completion: list[int], text: str | None) -> Episode:
    """A completion from the data, in the same form as a sampled one."""
    log: dict[str, Any] = {"prompt": problem.prompt, "completion": text or "", "finished": True}
    log |= {"gold": problem.answer, "reward": None, "rewards": {}}
    return Episode(prompt, completion=completion, finished=True, reward=1.0, log=log)


@dataclass(frozen=True)
class Imitation:
    chat: Chat
    toolbox: Toolbox | None = None
    all_turns: bool = False

    def examples(self, problem: Problem) -> list[Posed]:
        """Each trained turn follows the very prompt that the model would get for it.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does by removing their reasoning.
        """
        if problem.document:  # the whole text is imitated, so only its first token is the prompt
            ids = replace(self.chat, raw=True).encode_prompt(problem.prompt)
            return [_example(problem, ids[:1], [(self.chat.with_stop(ids[1:]), True)])]
        messages = problem.chat()
        examples: list[Posed] = []
        for turn in self._turns(messages):
            posed = _posed(problem, messages, turn.start)
            prompt, pieces = self._encode(problem, posed.prompt, messages[turn.start : turn.stop])
            so_far = _tokens(examples[-1]) if examples else []
            if so_far and prompt[: len(so_far)] == so_far:
                _extend(examples[-1].given[0], [(prompt[len(so_far) :], False), *pieces])
            elif pieces:
                examples.append(_example(posed, prompt, pieces))
        return examples

    def all_tokens(self, chat: list[Message]) -> list[int]:
        return [token for example in self.examples(Problem("", conversation=chat)) for token in _tokens(example)]

    def used_messages(self, problem: Problem) -> list[Message]:
        """The conversation up to its last trained answer."""
        chat = problem.chat()
        return chat[: self._trained(chat)[-1] + 1]

    def findings(self, problem: Problem) -> list[str]:
        """A sentence for each way in which the training on this row may not be what the user expects."""
        chat, findings = problem.chat(), []
        trained = self._trained(chat)
        for answer in (chat[index] for index in trained):
            if not any(text.strip() for text in strings_in([answer["content"], answer.get("tool_calls")])):
                findings.append("an answer is empty, which teaches the model to stop at once.")
            for field, value in answer.items():
                if isinstance(value, int | float) and field not in _MARKS:
                    findings.append(f"an answer's {field} is ignored. To leave an answer out, give it the weight 0.")
        if not problem.conversation:
            return findings
        if trained != replace(self, all_turns=True)._trained(chat):
            findings.append(
                "only the last answer is trained, and earlier ones are context. --all-turns trains them all."
            )
        if self.used_messages(problem) != chat:
            findings.append("the last messages are left out, since they are marked as bad or get no good answer.")
        if not holds_prompt(chat, problem.prompt):
            findings.append("the prompt column does not reach the model: SFT reads the conversation, which lacks it.")
        return findings

    def _trained(self, chat: list[Message]) -> list[int]:
        """The indices of the trained messages: the last answer that is not marked as bad, and any marked as good."""
        marks = {index: _mark(chat[index]) for index in range(1, len(chat)) if chat[index]["role"] == "assistant"}
        allowed = [index for index in marks if marks[index] is not False]
        if self.all_turns or not allowed:
            return allowed
        first = allowed[-1]
        if self.toolbox:  # with the calls that led up to it, as in an episode
            first = last_question(chat[:first]) + 1
        return [index for index in allowed if marks[index] or index >= first]

    def _turns(self, chat: list[Message]) -> list[range]:
        """Each trained message. With tools, those that only tool replies separate are one turn."""
        turns: list[range] = []
        for index in self._trained(chat):
            if turns and self.toolbox and all(message["role"] == "tool" for message in chat[turns[-1].stop : index]):
                turns[-1] = range(turns[-1].start, index + 1)
            else:
                turns.append(range(index, index + 1))
        return turns

    def _encode(self, problem: Problem, history: Prompt, messages: list[Message]) -> tuple[list[int], list[Piece]]:
        chat = replace(self.chat, raw=True) if problem.raw else self.chat
        if self.toolbox:
            return chat.encode_prompt(history), self.toolbox.format.pieces(history, messages)
        (answer,) = messages
        if history is problem.prompt and as_messages(history)[-1]["role"] == "assistant":  # a begun answer goes on
            return chat.encode_prompt(history), [(chat.encode_completion(answer["content"]), True)]
        prompt, ids = chat.encode_turn(history, answer)
        if answer.get("tool_calls") and not chat.decode(ids).strip():
            return prompt, []  # the template has dropped the call, and an empty answer must not take its place
        return prompt, [(ids, True)]


def _mark(message: Message) -> bool | None:
    mark = None
    for field, yes in _MARKS.items():
        if message.get(field) in (0, 1):
            mark = message[field] == yes
        elif field in message and field != "label":  # a label may also be a class
            raise UserError(f"a message's {field} must be 0 or 1, not {brief(message[field])}.")
    return mark


def _posed(problem: Problem, chat: list[Message], start: int) -> Problem:
    """The problem whose prompt is all that comes before the message `start`."""
    if chat[:start] == as_messages(problem.prompt):
        return problem
    answers_the_last_question = start > last_question(chat)
    return replace(problem, prompt=chat[:start], answer=problem.answer if answers_the_last_question else None)


def _example(problem: Problem, prompt: list[int], pieces: list[Piece]) -> Posed:
    episode = given_episode(problem, prompt, [], problem.demonstration)
    _extend(episode, pieces)
    return Posed(problem, prompt, (episode,))


def _extend(episode: Episode, pieces: list[Piece]) -> None:
    for ids, is_trained in pieces:
        if not is_trained:
            episode.told.update(range(len(episode.completion), len(episode.completion) + len(ids)))
        episode.completion += ids


def _tokens(example: Posed) -> list[int]:
    return example.prompt + example.given[0].completion
