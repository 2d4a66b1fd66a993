"""Tasks that need no download. Each is the same for every seed, and holds out problems it never trains on."""

import itertools
from random import Random

from nanorl.data.problems import Problem, Split, hold_out, tenth_by_hash


def _hold_out_first(count: int, problems: list[Problem]) -> Split:
    prompts = [str(problem.prompt) for problem in problems]
    return hold_out(problems, prompts, set(prompts[:count]))


def addition() -> Split:
    """ "47+38=" -> "85". A held-out sum is unseen in either order."""
    pairs = list(itertools.combinations_with_replacement(range(10, 100), 2))
    Random("addition").shuffle(pairs)
    sums = [(f"{x}+{y}=", str(a + b)) for a, b in pairs for x, y in sorted({(a, b), (b, a)})]
    problems = [Problem(prompt, answer, demonstration=answer) for prompt, answer in sums]
    return _hold_out_first(sum(len({a, b}) for a, b in pairs[:500]), problems)


def sorting() -> Split:
    """ "cabca=" -> "aabcc". Answers have 3 to 24 letters, so the length normalisers matter here."""
    random = Random("sorting")
    words: dict[str, str] = {}  # by their answer, so that no held-out answer is ever trained on
    while len(words) < 8000:
        word = "".join(random.choices("abcdefgh", k=random.randint(3, 24)))
        words["".join(sorted(word))] = word
    problems = [Problem(f"{word}=", answer, demonstration=answer) for answer, word in words.items()]
    random.shuffle(problems)
    return _hold_out_first(1000, problems)


def long_sums() -> Split:
    """ "512+377+908+146=" -> "1943". One demonstration in five asks the calculator, and the others answer at once."""
    random, problems = Random("calculator"), []
    for numbers in dict.fromkeys(tuple(sorted(random.choices(range(100, 1000), k=4))) for _ in range(20_000)):
        question, answer = "+".join(map(str, random.sample(numbers, 4))), sum(numbers)
        call = f"<<{question}={answer}>>" if random.random() < 0.2 else ""
        problems.append(Problem(f"{question}=", str(answer), demonstration=f"{call}{answer}"))
    return _hold_out_first(500, problems)


def digit_sums() -> Split:
    """ "7425__=" -> "Answer: 8", the last digit of 7 + 4 + 2 + 5.

    One demonstration in five begins with "<think>7138</think>", the last digits of the running totals. Each of those
    takes one addition, while a direct answer takes all the additions within one token.

    The tiny model finds the next digit by its position, so every prompt is padded to the same width. The digits are
    1 to 7: with all ten, one digit alone says nothing about a total, and the warm-up often fails to find the rule.
    """
    random, problems = Random("think"), []
    for _ in range(20_000):
        digits = "".join(random.choices("1234567", k=random.randint(2, 6)))
        totals = "".join(str(total % 10) for total in itertools.accumulate(map(int, digits)))
        working = f"<think>{totals}</think>" if random.random() < 0.2 else ""
        problems.append(Problem(f"{digits:_<6}=", totals[-1], demonstration=f"{working}Answer: {totals[-1]}"))
    in_any_order = ["".join(sorted(str(problem.prompt))) for problem in problems]
    split = hold_out(problems, in_any_order, tenth_by_hash(in_any_order))
    # Short problems repeat. That keeps them common in training, but an evaluation should count each one once.
    return Split(split.train, list({problem.prompt: problem for problem in split.held_out}.values()))


def arithmetic() -> Split:
    """ "What is 7 * 15 + 33 - 2?" -> "136". A small pretrained model is usually wrong, unless it writes the steps."""
    numbers = list(itertools.product(range(3, 10), range(11, 20), range(11, 50), range(2, 10)))
    problems = []
    for a, b, c, d in Random("arithmetic").sample(numbers, 4500):
        product, answer = a * b, a * b + c - d
        working = f"{a} * {b} = {product}, and {product} + {c} = {product + c}, and {product + c} - {d} = {answer}."
        problems.append(Problem(f"What is {a} * {b} + {c} - {d}?", str(answer), demonstration=working))
    return _hold_out_first(500, problems)


# In each list, the last three wordings are held out.
_PLUS = [
    "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
    "{name} found {a} {things} on Monday and {b} on Tuesday. How many did {name} find in all?",
    "There are {a} {things} in a box. {name} puts in {b} more. How many are in the box?",
    "{name} has {a} {things}. {friend} has {b}. How many {things} do they have together?",
    "A shop sold {a} {things} in the morning and {b} in the afternoon. How many did it sell?",
    "{name} owns {a} {things} and buys another {b}. What is the total number of {things}?",
    "{friend} gives {b} {things} to {name}, who already had {a}. How many does {name} have now?",
    "One bag holds {a} {things} and another holds {b}. How many {things} are there altogether?",
    "{name} collected {a} {things}, then collected {b} more. How many {things} were collected?",
    "A shelf had {a} {things} on it, and {friend} added {b}. How many {things} are on the shelf?",
    "Last week {name} made {a} {things}. This week {name} made {b}. How many is that in total?",
]
_MINUS = [
    "{name} has {a} {things} and gives away {b}. How many {things} are left?",
    "There are {a} {things} in a box. {name} takes out {b}. How many are still in the box?",
    "{name} had {a} {things} but lost {b} of them. How many does {name} have now?",
    "A shop had {a} {things} and sold {b}. How many {things} remain?",
    "{name} owns {a} {things} and hands {b} to {friend}. How many does {name} keep?",
    "Out of {a} {things}, {friend} threw away {b}. How many {things} are left over?",
    "{name} bought {a} {things} and used {b}. How many {things} does {name} still have?",
    "{name} gave away {b} of {a} {things}. How many {things} does {name} have left?",
    "If {b} {things} are taken from a pile of {a}, how many {things} remain?",
    "A bag held {a} {things} until {b} fell out. How many {things} are in the bag now?",
    "{name} started with {a} {things} and donated {b}. How many {things} remain?",
    "A shelf had {a} {things} on it, and {friend} removed {b}. How many {things} are on the shelf?",
    "{friend} borrowed {b} of the {a} {things} that {name} had. How many does {name} have left?",
]
_NAMES = ["Ada", "Ben", "Chen", "Dara", "Eli", "Fatima", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena"]
_THINGS = ["apples", "books", "cards", "coins", "cups", "marbles", "pens", "shells", "stamps", "toys"]


def word_problems() -> Split:
    """One-step story sums. Held-out problems have both wordings and pairs of numbers that training lacks.

    RL can only reinforce arithmetic that a model has. Given the equation, SmolLM2-135M adds such numbers four
    times in five, but subtracts that well only from 12 or less.
    """
    random = Random("word-problems")
    pairs = [(a, b) for a in range(3, 31) for b in range(2, min(a, 21))]
    unseen = set(random.sample(pairs, len(pairs) // 5))

    def problem(held_out: bool) -> Problem:
        stories, sign, largest = random.choice([(_PLUS, 1, 30), (_MINUS, -1, 12)])
        a, b = random.choice([pair for pair in pairs if pair[0] <= largest and (pair in unseen) == held_out])
        name, friend = random.sample(_NAMES, 2)
        story = random.choice(stories[-3:] if held_out else stories[:-3])
        prompt = story.format(a=a, b=b, name=name, friend=friend, things=random.choice(_THINGS))
        answer = a + sign * b
        return Problem(f"Question: {prompt}\nShort answer:", str(answer), demonstration=f"The answer is {answer}.")

    return Split([problem(held_out=False) for _ in range(4000)], [problem(held_out=True) for _ in range(500)])
