"""Pairs of answers, one preferred, as token ids."""

from collections.abc import Sequence

from nanorl.collect import Question
from nanorl.data.problems import Problem
from nanorl.pretrained import Tokenizer
from nanorl.pretrained.tokenizer import Message, as_answer, as_messages
from nanorl.support.console import warn
from nanorl.tasks.reward_model import shared_length
from nanorl.tasks.row_report import RowReport, naming
from nanorl.tasks.survival import Survival


def encode_pairs(
    problems: Sequence[Problem],
    tokenizer: Tokenizer,
    *,
    raw: bool,
    limit: int,
    completion_limit: int,
    for_policy: bool = False,
    name: str = "rows",
) -> list[Question]:
    """Each pair as the tokens that its texts share, and the rest of each. A long answer loses its end.

    A policy gives no log-prob to a text's first token. So `for_policy`, two texts that share no token are put after
    the EOS token, which is what came before a document in pre-training.
    """
    questions, cut = [], 0
    report = RowReport(len(problems), name)
    survival = Survival(tokenizer, lambda chat: tokenizer.encode_dialogue(chat[:-1], chat[-1], raw), raw)
    for problem in problems:
        whole = problem.pair or (as_answer(problem.demonstration or ""), as_answer(problem.rejected or ""))
        answers = tuple(_shortened(answer, tokenizer, completion_limit) for answer in whole)
        with naming(problem):
            chosen, rejected = (tokenizer.encode_dialogue(problem.prompt, answer, raw) for answer in answers)
        if for_policy:  # it must not learn to stop in mid-sentence
            chosen = chosen if answers[0] == whole[0] else _unfinished(chosen, tokenizer)
            rejected = rejected if answers[1] == whole[1] else _unfinished(rejected, tokenizer)
        if for_policy and chosen[:1] != rejected[:1]:
            chosen, rejected = tokenizer.stop_ids[:1] + chosen, tokenizer.stop_ids[:1] + rejected
        shared = shared_length([chosen, rejected])
        if problem.rejected is None:
            fault = "no chosen and rejected answers"
        elif whole[0] == whole[1]:
            fault = "a tie"
        elif not (raw or problem.prompt):
            fault = "no prompt, unlike the other rows"
        elif len(tokenizer.encode_prompt(problem.prompt, raw)) > limit:
            fault = f"a prompt over {limit:,} tokens (--max-prompt-tokens)"
        elif chosen == rejected and answers != whole:
            fault = f"answers that are identical once cut to {completion_limit:,} tokens (--max-new-tokens)"
        elif chosen == rejected:
            fault = "answers that differ only in what does not reach the model, such as spaces or reasoning"
        else:
            questions.append(Question(problem, chosen[:shared], chosen[shared:], rejected[shared:]))
            cut += answers != whole
            good, bad = ([*as_messages(problem.prompt), answer] for answer in whole)
            report.note(problem, survival.findings(good) + survival.findings(bad))
            continue
        report.skip(problem, fault)
    report.finish()
    if cut:
        warn(
            f"{cut:,} of {len(questions):,} pairs have an answer cut to {completion_limit:,} tokens (--max-new-tokens)."
        )
    return questions


def _unfinished(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Without its last stop token, and the few tokens that a template may put after that."""
    stops = [position for position in range(len(ids))[-4:] if ids[position] in tokenizer.stop_ids]
    return ids[: max(stops, default=len(ids))]


def _shortened(answer: Message, tokenizer: Tokenizer, limit: int) -> Message:
    """It is cut as text, so that the stop token or the template still ends it, as in RL."""
    ids = tokenizer.encode(answer["content"])
    return answer if len(ids) <= limit else answer | {"content": tokenizer.decode(ids[:limit])}
