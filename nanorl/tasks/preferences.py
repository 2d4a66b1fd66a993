"""Pairs of answers, one preferred, as token ids."""

from collections.abc import Sequence

from nanorl.data.problems import Problem
from nanorl.pretrained import Chat
from nanorl.pretrained.chat import Message, as_answer, as_messages
from nanorl.support.console import warn
from nanorl.tasks.demonstrations import Posed, given_episode
from nanorl.tasks.reward_model import shared_length
from nanorl.tasks.row_report import RowReport, naming
from nanorl.tasks.survival import Survival


def pose_pairs(
    problems: Sequence[Problem], chat: Chat, limit: float, completion_limit: int, for_policy: bool, report: RowReport
) -> list[Posed]:
    """Each pair as the tokens that its texts share, and the rest of each. A long answer loses its end.

    A policy gives no log-prob to a text's first token. So `for_policy`, two texts that share no token are put after
    the EOS token, which is what came before a document in pre-training.
    """
    rows, cut = [], 0
    survival = Survival(chat, lambda messages: chat.encode_dialogue(messages[:-1], messages[-1]))
    for problem in problems:
        whole = problem.pair or (as_answer(problem.demonstration or ""), as_answer(problem.rejected or ""))
        answers = tuple(_shortened(answer, chat, completion_limit) for answer in whole)
        with naming(problem):
            chosen, rejected = (chat.encode_dialogue(problem.prompt, answer) for answer in answers)
        if for_policy:  # it must not learn to stop in mid-sentence
            chosen = chosen if answers[0] == whole[0] else _unfinished(chosen, chat)
            rejected = rejected if answers[1] == whole[1] else _unfinished(rejected, chat)
        if for_policy and chosen[:1] != rejected[:1]:
            chosen, rejected = chat.stop_ids[:1] + chosen, chat.stop_ids[:1] + rejected
        shared = shared_length([chosen, rejected])
        if problem.rejected is None:
            fault = "no chosen and rejected answers"
        elif whole[0] == whole[1]:
            fault = "a tie"
        elif not (chat.raw or problem.prompt):
            fault = "no prompt, unlike the other rows"
        elif len(chat.encode_prompt(problem.prompt)) > limit:
            fault = f"a prompt over {limit:,} tokens (--max-prompt-tokens)"
        elif chosen == rejected and answers != whole:
            fault = f"answers that are identical once cut to {completion_limit:,} tokens (--max-new-tokens)"
        elif chosen == rejected:
            fault = "answers that differ only in what does not reach the model, such as spaces or reasoning"
        else:
            start = chosen[:shared]
            first = given_episode(problem, start, chosen[shared:], problem.demonstration)
            second = given_episode(problem, start, rejected[shared:], problem.rejected)
            rows.append(Posed(problem, start, (first, second)))
            cut += answers != whole
            good, bad = ([*as_messages(problem.prompt), answer] for answer in whole)
            report.note(problem, survival.findings(good) + survival.findings(bad))
            continue
        report.skip(problem, fault)
    if cut:
        warn(f"{cut:,} of {len(rows):,} pairs have an answer cut to {completion_limit:,} tokens (--max-new-tokens).")
    return rows


def _unfinished(ids: list[int], chat: Chat) -> list[int]:
    """Without its last stop token, and the few tokens that a template may put after that."""
    stops = [position for position in range(len(ids))[-4:] if ids[position] in chat.stop_ids]
    return ids[: max(stops, default=len(ids))]


def _shortened(answer: Message, chat: Chat, limit: int) -> Message:
    """It is cut as text, so that the stop token or the template still ends it, as in RL."""
    ids = chat.encode(answer["content"])
    return answer if len(ids) <= limit else answer | {"content": chat.decode(ids[:limit])}
