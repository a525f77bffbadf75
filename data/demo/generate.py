"""Write the demo's cases: `python data/demo/generate.py > data/demo/cases.jsonl`.

The stand-in is off by one whenever the first term is a multiple of 5, so the categories score differently.
"""

import json
import random
from collections.abc import Iterator

CASES_EACH = 600
TERMS = {
    "two-digit": (range(10, 100), range(10, 100)),
    "six-digit": (range(100_000, 1_000_000), range(100_000, 1_000_000)),
    "odd": (range(101, 1000, 2), range(101, 1000, 2)),
    "near-a-hundred": (range(96, 105), range(100, 1000)),
    "prices": (
        [dollars * 100 + cents for dollars in range(1, 50) for cents in (49, 95, 99)],
        range(5, 500, 5),
    ),
}


def cases() -> Iterator[dict[str, str]]:
    chance, seen = random.Random(1), set()
    for category, (firsts, seconds) in TERMS.items():
        count = 0
        while count < CASES_EACH:
            a, b = chance.choice(firsts), chance.choice(seconds)
            if (a, b) not in seen:
                seen.add((a, b))
                count += 1
                question = f"What is {a} + {b}?"
                yield {
                    "id": f"{category}-{count}",
                    "input": question,
                    "expected": str(a + b),
                    "category": category,
                }


if __name__ == "__main__":
    for case in cases():
        print(json.dumps(case))
