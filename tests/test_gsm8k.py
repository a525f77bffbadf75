"""Two models' published GSM8K solutions get the verdicts that were published with them."""

import json
from pathlib import Path

import duckdb
import pandas as pd
import pytest

MODELS = pytest.mark.parametrize(("model", "right"), [("6b_verification", 515), ("175b_finetuning", 458)])
TOTAL = 1319


@pytest.fixture
def solutions(shared_data):
    return shared_data / "gsm8k" / "solutions.jsonl"


def published(solutions, model):
    rows = map(json.loads, solutions.read_bytes().splitlines())
    return {row["question"]: (row[model]["solution"], row[model]["is_correct"]) for row in rows}


def score(evalmill, solutions, right, *agent):
    """Each question's output and verdict, as pandas reads them. DuckDB and the summary must agree."""
    options = ["--field", "expected=ground_truth", "--check", "number", "--out", "run", "--json"]
    done = evalmill("run", solutions, *agent, *options)
    assert done.returncode == 1, done.stderr
    [summary] = json.loads(done.stdout)["variants"]
    assert (summary["passed"], summary["failed"], summary["errors"]) == (right, TOTAL - right, 0)
    counts = duckdb.sql("SELECT status, count(*) FROM 'run/results/*.parquet' GROUP BY status").fetchall()
    assert dict(counts) == {"passed": right, "failed": TOTAL - right}
    return {
        row.input: (row.output, row.status == "passed") for row in pd.read_parquet("run/results").itertuples()
    }


@MODELS
def test_recorded_solutions(evalmill, solutions, model, right):
    recorded = ["--agent", "recorded", "--field", f"output={model}.solution"]
    assert score(evalmill, solutions, right, *recorded) == published(solutions, model)


@MODELS
@pytest.mark.parametrize("wire", ["openai", pytest.param("anthropic", marks=pytest.mark.heavy)])
def test_solutions_replayed_over_http(evalmill, provider, solutions, model, right, wire):
    wanted = published(solutions, model)
    lines = (json.dumps({"input": question, "output": output}) for question, (output, _) in wanted.items())
    Path("replay.jsonl").write_text("\n".join(lines))
    server = provider(replay="replay.jsonl")
    assert score(evalmill, solutions, right, "--model", f"{wire}/{model}") == wanted
    assert server.stats()["requests"] == TOTAL
