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
    """The one encoder of given answers: for SFT, for each side of a pair, and for what a reward model scores."""

    chat: Chat
    toolbox: Toolbox | None = None
    all_turns: bool | None = None

    def examples(self, problem: Problem, trained: list[int], joined: bool = False) -> list[Posed]:
        """Each `trained` message of the problem's chat follows the very prompt that the model would get for it.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does by removing their reasoning.
        If the turns are `joined`, it is always one: the earlier turns stay as they were written, as in an RL episode.
        """
        if problem.document:  # the whole text is imitated, so only its first token is the prompt
            ids = replace(self.chat, raw=True).encode_prompt(problem.prompt)
            return [_example(problem, ids[:1], [(self.chat.with_stop(ids[1:]), True)])]
        chat, messages = problem.own_chat(self.chat), problem.chat()
        examples: list[Posed] = []
        done = 0  # the messages before this index are in the examples
        for turn in self._turns(messages, trained):
            prompt, pieces = self._encode(chat, problem, turn)
            so_far = tokens_of(examples[-1]) if examples else []
            if so_far and prompt[: len(so_far)] == so_far:
                _extend(examples[-1].given[0], [(prompt[len(so_far) :], False), *pieces])
            elif so_far and joined:
                between = chat.encode_between(messages[done : turn.start], messages[turn.start])
                _extend(examples[-1].given[0], [(between, False), *pieces])
            elif pieces:
                examples.append(_example(_posed(problem, turn.start), prompt, pieces))
            done = turn.stop
        return examples

    def scored(self, problem: Problem) -> Posed:
        """What a reward model reads: the last turn as for SFT, and then whatever the template ends a chat with."""
        messages = problem.chat()
        history, is_begun = _before(problem, len(messages) - 1)
        prompt, ids = problem.own_chat(self.chat).encode_turn(history, messages[-1], is_begun=is_begun, to_the_end=True)
        return _example(problem, prompt, [(ids, True)])

    def trained(self, problem: Problem) -> list[int]:
        """The indices of the messages that SFT trains. A message's own mark counts most."""
        chat = problem.chat()
        marks = {index: mark_of(chat[index]) for index in range(1, len(chat)) if chat[index]["role"] == "assistant"}
        asked = as_messages(problem.after_history(problem.prompt))
        if not problem.is_whole_chat:
            marks.pop(len(asked) - 1, None)  # a begun answer is not a turn of its own
        allowed = [index for index in marks if marks[index] is not False]
        if self.all_turns or not allowed:
            return allowed
        first = allowed[-1]
        if self.toolbox:  # with the calls that led up to it, as in an episode
            first = last_question(chat[:first]) + 1
        if self.all_turns is None:
            first = 0 if problem.is_whole_chat or problem.history else min(first, len(asked))
        return [index for index in allowed if marks[index] or index >= first]

    def _turns(self, chat: list[Message], trained: list[int]) -> list[range]:
        """Each trained message. With tools, those that only tool replies separate are one turn."""
        turns: list[range] = []
        for index in trained:
            if turns and self.toolbox and all(message["role"] == "tool" for message in chat[turns[-1].stop : index]):
                turns[-1] = range(turns[-1].start, index + 1)
            else:
                turns.append(range(index, index + 1))
        return turns

    def _encode(self, chat: Chat, problem: Problem, turn: range) -> tuple[list[int], list[Piece]]:
        history, is_begun = _before(problem, turn.start)
        messages = problem.chat()[turn.start : turn.stop]
        if self.toolbox:
            return chat.encode_prompt(history), self.toolbox.format.pieces(history, messages)
        (answer,) = messages
        prompt, ids = chat.encode_turn(history, answer, is_begun=is_begun)
        if answer.get("tool_calls") and not chat.decode(ids).strip():
            return prompt, []  # the template has dropped the call, and an empty answer must not take its place
        return prompt, [(ids, True)]


def findings(problem: Problem, trained: list[int]) -> list[str]:
    """A sentence for each way in which SFT on this row may not be what the user expects."""
    chat, found = problem.chat(), []
    for answer in (chat[index] for index in trained):
        if not any(text.strip() for text in strings_in([answer["content"], answer.get("tool_calls")])):
            found.append("an answer is empty, which teaches the model to stop at once.")
        for field, value in answer.items():
            if isinstance(value, int | float) and field not in _MARKS:
                found.append(f"an answer's {field} is ignored. To leave an answer out, give it the weight 0.")
    if problem.conversation and not holds_prompt(chat, problem.prompt):
        found.append("the prompt column does not reach the model: SFT reads the conversation, which lacks it.")
    return found


def mark_of(message: Message) -> bool | None:
    mark = None
    for field, yes in _MARKS.items():
        if message.get(field) in (0, 1):
            mark = message[field] == yes
        elif field in message and field != "label":  # a label may also be a class
            raise UserError(f"a message's {field} must be 0 or 1, not {brief(message[field])}.")
    return mark


def _before(problem: Problem, start: int) -> tuple[Prompt, bool]:
    """All that comes before the message `start`, and whether the data has begun that message in its prompt."""
    earlier, prompt = problem.chat()[:start], problem.after_history(problem.prompt)
    if earlier == as_messages(prompt):
        return prompt, earlier[-1]["role"] == "assistant"
    return earlier, False


def _posed(problem: Problem, start: int) -> Problem:
    """The problem whose prompt is all that comes before the message `start`."""
    chat = problem.chat()
    if chat[:start] == as_messages(problem.after_history(problem.prompt)):
        return problem
    answer = problem.answer if start > last_question(chat) else None
    return replace(problem, prompt=chat[:start], history=None, answer=answer)


def _example(problem: Problem, prompt: list[int], pieces: list[Piece]) -> Posed:
    episode = given_episode(problem, prompt, [], problem.demonstration)
    _extend(episode, pieces)
    return Posed(problem, prompt, (episode,))


def _extend(episode: Episode, pieces: list[Piece]) -> None:
    for ids, is_trained in pieces:
        if not is_trained:
            episode.told.update(range(len(episode.completion), len(episode.completion) + len(ids)))
        episode.completion += ids


def tokens_of(example: Posed) -> list[int]:
    return example.prompt + example.given[0].completion
