"""Seeded cases: sums wrapped in prose of uneven length, with quotes, line ends and several scripts.

python -m pathbench.inputs FILE COUNT KIND
"""

import csv
import gzip
import json
import random
import sys
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path

WRONG_ONE_IN = 5
RECORDED_WRONG_ONE_IN = 4
EDITED_ONE_IN = 100
SHORT, LONG = 200, 10_000

_ODD_WORDS = ["naïve", "東京", "Привет", '"quoted"', "it's", "<b>", "R&D", "50%", "{x}", "a\\b", "🙂"]
_TOPICS = ["billing", "geometry", "Réseau", "small talk", "travel", "units", "word problems"]


@cache
def _corpus() -> str:
    """Words drawn by Zipf's law, which compress about as prose does. Longer than a compressor's window."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfw", k=chance.randint(2, 9))) for _ in range(5000)]
    words[10:10] = ["so,", "end.", "then:\n"]
    words[300:300] = _ODD_WORDS
    return " ".join(chance.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=700_000))


def prose(seed: int, typical: int) -> str:
    """From a quarter of the typical length to over twice it."""
    mixed, text = seed * 2654435761, _corpus()
    length = int(typical * (0.5 + mixed % 997 / 997) ** 2)
    start = mixed % (len(text) - length)
    return f"Well {text[start : start + length]}".strip()


def answer(a: int, b: int, length: int = SHORT, wrong_one_in: int = WRONG_ONE_IN) -> str:
    return f"{prose(a + b, length)}\nThe answer is {a + b + (a % wrong_one_in == 0)}."


def one_in(every: int, count: int) -> int:
    """How many of so many cases are wrong, or edited."""
    return len(range(0, count, every))


def cases(count: int, kind: str) -> Iterator[dict[str, str]]:
    """`kind` is short, long, edited (short, with a few inputs reworded) or recorded (short, with outputs)."""
    chance = random.Random(1)
    for number in range(count):
        a, b = 20 * chance.randrange(50_000) + number % 20, chance.randrange(1000)
        edit = "Think again. " * (kind == "edited" and number % EDITED_ONE_IN == 0)
        case = {
            "id": str(uuid.UUID(int=chance.getrandbits(128))),
            "question": f"{edit}{prose(number, LONG if kind == 'long' else SHORT)}\nWhat is {a} + {b}?",
            "answer": str(a + b),
            "category": chance.choice(_TOPICS),
            "level": chance.choice(["easy", "fair", "hard"]),
        }
        if kind == "recorded":
            case["output"] = answer(a, b, wrong_one_in=RECORDED_WRONG_ONE_IN)
        yield case


def write(path: Path, rows: list[dict[str, str]]) -> None:
    def spelt(value: object, **layout: int) -> str:
        return json.dumps(value, ensure_ascii=False, **layout)

    match path.name.partition(".")[2]:
        case "jsonl":
            path.write_text("".join(f"{spelt(row)}\n" for row in rows))
        case "jsonl.gz":
            path.write_bytes(gzip.compress("".join(f"{spelt(row)}\n" for row in rows).encode(), 1))
        case "json":
            path.write_text(spelt(rows, indent=2))
        case "toml":
            tables = ("".join(f"{key} = {spelt(text)}\n" for key, text in row.items()) for row in rows)
            path.write_text("".join(f"[[cases]]\n{table}\n" for table in tables))
        case "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        case "yaml":
            import yaml

            path.write_text(yaml.dump(rows, Dumper=yaml.CSafeDumper, allow_unicode=True, sort_keys=False))
        case "parquet":
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.Table.from_pylist(rows), path)
        case "xlsx":
            import openpyxl

            book = openpyxl.Workbook(write_only=True)
            sheet = book.create_sheet()
            for cells in [rows[0], *(row.values() for row in rows)]:
                sheet.append(list(cells))
            book.save(path)


if __name__ == "__main__":
    write(Path(sys.argv[1]), list(cases(int(sys.argv[2]), sys.argv[3])))
