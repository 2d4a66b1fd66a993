"""A reward for question answering over given passages. passages.toml puts it beside the built-in ones."""

import re


def citation(last_turn: list[str], source: list[int]) -> list[float]:
    """1 for citing the passage that holds the answer, and no other. Citing them all earns nothing."""
    cited = [set(re.findall(r"\[(\d+)\]", text)) for text in last_turn]
    return [float(numbers == {str(right)}) for numbers, right in zip(cited, source, strict=True)]
