"""Story problems with a product of two three-digit numbers, for the table `real-tool-use` of tables.py."""

import json
from pathlib import Path
from random import Random

# Each wording, and whether its third number is added to the product (1), taken off (-1) or missing (0).
WORDINGS = [
    ("A factory makes {a} bolts each day. How many bolts does it make in {b} days?", 0),
    ("A ticket costs {a} dollars, and {b} tickets are sold. How many dollars are taken in?", 0),
    ("A train carries {a} passengers on each trip. It makes {b} trips. How many passengers does it carry in all?", 0),
    ("A warehouse has {a} crates, and each crate holds {b} oranges. How many oranges are there?", 0),
    ("Each of {a} schools gets {b} books. How many books is that altogether?", 0),
    ("A farm has {a} rows of {b} trees. A storm fells {c} trees. How many are left?", -1),
    ("A printer prints {a} copies of a book of {b} pages, and {c} extra pages. How many pages does it print?", 1),
]


def write(path: Path, count: int, seed: str) -> Path:
    random, lines = Random(seed), []
    for _ in range(count):
        wording, sign = random.choice(WORDINGS)
        a, b, c = (random.randrange(101, 1000) for _ in range(3))
        lines.append(json.dumps({"prompt": wording.format(a=a, b=b, c=c), "answer": str(a * b + sign * c)}) + "\n")
    path.write_text("".join(lines), encoding="utf-8")
    return path
