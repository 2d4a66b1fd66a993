"""From problems as text to questions as one model's token ids."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from nanorl.collect import Question
from nanorl.pretrained import Tokenizer
from nanorl.support.console import UserError, warn
from nanorl.tasks.problems import Problem
from nanorl.tools.toolbox import Toolbox


def encode(
    problems: Sequence[Problem],
    tokenizer: Tokenizer,
    *,
    raw: bool,
    limit: int,
    demonstration_limit: int = 0,
    toolbox: Toolbox | None = None,
) -> list[Question]:
    """Whatever is too long is skipped, never cut: a cut would go through the template or lose the ending.

    Demonstrations are only encoded if there is a `demonstration_limit`.
    """
    imitating = demonstration_limit > 0
    shown = [demonstration_of(problem, tokenizer, toolbox, imitating) for problem in problems]
    posed = [(problem.prompt, raw or problem.raw or (imitating and problem.document)) for problem, _, _ in shown]
    questions = []
    skipped = defaultdict(list)
    for (problem, demonstration, told), prompt in zip(shown, tokenizer.encode_prompts(posed), strict=True):
        if imitating and problem.document:  # the whole text is imitated, so only its first token is the prompt
            prompt, demonstration = prompt[:1], prompt[1:] + tokenizer.stop_ids[:1]
        if not prompt:
            skipped["no prompt"].append(problem.place)
        elif len(prompt) > limit:
            skipped[f"a prompt over {limit:,} tokens (--max-prompt-tokens)"].append(problem.place)
        elif len(demonstration) > demonstration_limit:
            skipped[f"a completion over {demonstration_limit:,} tokens (--max-new-tokens)"].append(problem.place)
        elif imitating and not demonstration:
            skipped["no completion or answer column to imitate"].append(problem.place)
        else:
            questions.append(Question(problem, prompt, demonstration, told=told))
    report_skipped(skipped, len(problems))
    return questions


def demonstration_of(
    problem: Problem, tokenizer: Tokenizer, toolbox: Toolbox | None, wanted: bool = True
) -> tuple[Problem, list[int], Collection[int]]:
    """The problem as it is posed, the tokens to imitate, and the positions among them that a tool wrote."""
    if toolbox:
        return toolbox.demonstration(problem, wanted)
    if not wanted or problem.demonstration is None:
        return problem, [], ()
    return problem, tokenizer.encode(problem.demonstration) + tokenizer.stop_ids[:1], ()


def report_skipped(skipped: dict[str, list[str]], rows: int) -> None:
    """`skipped` maps each reason to the origins of its rows."""
    if sum(map(len, skipped.values())) == rows:
        raise UserError(f"no row is left: each has {' or '.join(skipped)}. See {next(iter(skipped.values()))[0]}.")
    for reason, origins in skipped.items():
        listed = ", ".join(origins[:3]) + (", ..." if len(origins) > 3 else "")
        warn(f"skipped {len(origins):,} of {rows:,} rows, with {reason}: {listed}")
