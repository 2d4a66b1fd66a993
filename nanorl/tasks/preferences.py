"""Pairs of answers, one preferred, as token ids. A pair is two demonstrations."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

from nanorl.data.problems import Problem
from nanorl.pretrained.chat import as_messages
from nanorl.rollouts import Episode
from nanorl.tasks.demonstrations import Imitation, Posed, mark_of
from nanorl.tasks.posing import Limits, on_every_core
from nanorl.tasks.reward_model import shared_length
from nanorl.tasks.row_report import RowReport
from nanorl.tasks.survival import Survival


def pose_pairs(
    problems: Sequence[Problem], imitation: Imitation, limits: Limits, for_policy: bool, report: RowReport
) -> list[Posed]:
    """With --max-answer-tokens, a long answer loses its end.

    For a policy it then stays open, so that it does not teach stopping in mid-sentence. A reward model only ever
    scores finished answers, so there it keeps its `ending`.
    """

    def encode(problem: Problem, trained: list[int]) -> list[Posed]:
        return imitation.examples(problem, trained, joined=True) if for_policy else [imitation.scored(problem)]

    one, other = (encode(Problem("?", demonstration=text), [1])[0].given[0].completion for text in "12")
    ending = list(commonprefix([one[::-1], other[::-1]]))[::-1]
    chat, survival, rows = imitation.chat, Survival(imitation.chat, encode), []

    def encoded(problem: Problem) -> tuple[str | None, list[str], list[Episode]]:
        fault = _fault(problem, chat.raw)
        sides = [] if fault else [(side, _own_turns(side)) for side in (problem, problem.swapped())]
        found = [finding for side, own in sides for finding in survival.check(side, own if for_policy else own[-1:])]
        return fault, found, [example.given[0] for side, own in sides for example in encode(side, own)]

    for problem, (fault, found, whole) in zip(problems, on_every_core(encoded, problems), strict=True):
        if fault:
            report.skip(problem, fault)
            continue
        pair = [_cut(episode, limits.answer, ending, for_policy) for episode in whole]
        is_cut = pair != whole
        fault = _token_fault(pair, limits, is_cut)
        if fault:
            report.skip(problem, fault)
            continue
        report.note(problem, found + is_cut * [f"an answer is cut to {limits.answer:,} tokens (--max-answer-tokens)."])
        rows.append(_sharing_a_prompt(problem, pair, chat.stop_ids[:1] if for_policy else []))
    return rows


def _fault(problem: Problem, raw: bool) -> str | None:
    if problem.rejected is None:
        return "no chosen and rejected answers"
    if problem.chat() == problem.swapped().chat():
        return "a tie"
    return None if raw or problem.prompt else "no prompt, unlike the other rows"


def _token_fault(pair: list[Episode], limits: Limits, is_cut: bool) -> str | None:
    if len(pair) < 2:
        return "an answer that is only a tool call, which the chat template drops"
    chosen, rejected = pair
    if chosen.prompt + chosen.completion != rejected.prompt + rejected.completion:
        return limits.fault(chosen.prompt, chosen.completion) or limits.fault(rejected.prompt, rejected.completion)
    if is_cut:
        return f"answers that are identical once cut to {limits.answer:,} tokens (--max-answer-tokens)"
    return "answers that differ only in what does not reach the model, such as spaces"


def _own_turns(side: Problem) -> list[int]:
    """The assistant's messages after the prompt. The last one counts whatever its mark, as a rejected one is bad."""
    chat, start = side.chat(), len(as_messages(side.after_history(side.prompt)))
    earlier = [index for index in range(start, len(chat) - 1) if chat[index]["role"] == "assistant"]
    return [index for index in earlier if mark_of(chat[index]) is not False] + [len(chat) - 1]


def _cut(episode: Episode, limit: float, ending: list[int], stays_open: bool) -> Episode:
    if len(episode.completion) - len(ending) <= limit:
        return episode
    kept = episode.completion[: int(limit)]
    told = {position for position in episode.told if position < limit}
    return replace(episode, completion=kept if stays_open else kept + ending, told=told)


def _sharing_a_prompt(problem: Problem, pair: list[Episode], opening: list[int]) -> Posed:
    """The tokens that both texts begin with become their prompt, and so are computed once.

    A policy gives no log-prob to a text's first token. So two texts that share none are put after the `opening`:
    the EOS token, which is what came before a document in pre-training.
    """
    texts = [episode.prompt + episode.completion for episode in pair]
    opening = opening if texts[0][:1] != texts[1][:1] else []
    shared = shared_length([opening + text for text in texts])
    episodes = []
    for episode, text in zip(pair, texts, strict=True):
        ids, asked = opening + text, len(opening + episode.prompt)
        observed = [*range(asked), *(asked + position for position in episode.told)]
        told = {position - shared for position in observed if position >= shared}
        log = episode.log | {"shared_tokens": max(0, shared - asked)}  # of the answer, which the viewer shows whole
        episodes.append(replace(episode, prompt=ids[:shared], completion=ids[shared:], told=told, log=log))
    return Posed(problem, episodes[0].prompt, tuple(episodes))
