"""Floors that make no call: a bare loop over a file, or DuckDB on the very folder that evalmill reads."""

import json
import shutil
import sys
from pathlib import Path

from pathbench.floors import Results, arrow, read, scored, status

_LISTED = "task_id, status, category, input, expected, output, scores[1].reason, latency_s"


def recorded(path):
    with Results() as results:
        for case in read(path):
            results.add(scored(case, case["output"]))


def plan(path, run=None):
    """Count the cases whose input has no answer yet, and guess their tokens."""
    done = {}
    if run:
        table = arrow()[1].read_table(f"{run}/results", columns=["task_id", "input"])
        done = dict(zip(*table.to_pydict().values(), strict=True))
    tokens = [len(case["question"]) // 4 for case in read(path) if done.get(case["id"]) != case["question"]]
    print(json.dumps({"calls": {"agent": len(tokens)}, "tokens": sum(tokens)}))


def rejudge():
    parts = list(Path("run/results").glob("*.parquet"))
    columns = ["task_id", "input", "expected", "output", "category", "metadata", "latency_s"]
    with Results() as results:
        for part in parts:
            for batch in arrow()[1].ParquetFile(part).iter_batches(4096, columns=columns):
                for row in batch.to_pylist():
                    results.add(row | {"status": status(f" {row['expected']}." in row["output"][-40:])})
            part.unlink()


def _sql(query):
    import duckdb

    rows = duckdb.sql(query)
    return rows and [dict(zip(rows.columns, row, strict=True)) for row in rows.fetchall()]


def _results(run):
    return f"'{run}/results/*.parquet'"


def _summary(run):
    """Counts, score, latency and tokens, in all and for each category."""
    whole, *categories = _sql(f"""
        SELECT category, count(*) AS total, count_if(status = 'passed')::INT AS passed, avg(score) AS score,
            quantile_cont(latency_s, [0.5, 0.9, 0.99]) AS latency, sum(output_tokens)::INT AS tokens
        FROM {_results(run)} GROUP BY ROLLUP (category) ORDER BY total DESC, category NULLS FIRST""")
    return {"variants": [whole | {"categories": categories}]}


def report(run, output=None):
    summary = _summary(run)
    print(json.dumps(summary))
    match output and Path(output).suffix:
        case ".csv":
            _sql(f"COPY (FROM {_results(run)}) TO '{output}'")
        case ".json":
            _sql(f"COPY (SELECT {_LISTED}, metadata FROM {_results(run)}) TO '{output}' (ARRAY)")
        case ".xml":
            _junit(run, Path(output))
        case ".html" | ".md" as kind:
            from html import escape

            most = 1000 if kind == ".html" else 20
            rows = _sql(f"SELECT {_LISTED} FROM {_results(run)} WHERE status = 'failed' LIMIT {most}")
            lines = ("<tr>" + "".join(f"<td>{escape(str(cell))}" for cell in row.values()) for row in rows)
            Path(output).write_text(f"<pre>{summary}</pre><table>{''.join(lines)}</table>")


def _junit(run, output):
    from html import escape

    import duckdb

    rows = duckdb.connect().execute(f"SELECT {_LISTED} FROM {_results(run)}")
    with output.open("w") as file:
        file.write("<testsuite>\n")
        while batch := rows.fetchmany(4096):
            for name, verdict, group, *texts, seconds in batch:
                failure = f"<failure>{escape(' '.join(texts))}</failure>" if verdict == "failed" else ""
                file.write(
                    f'<testcase name="{escape(name)}" classname="{escape(group)}" time="{seconds:.3f}">'
                )
                file.write(f"{failure}</testcase>\n")
        file.write("</testsuite>\n")


def query(run, sql):
    print(json.dumps(_sql(f"WITH results AS (FROM {_results(run)}) {sql}")))


def compare(a, b):
    [found] = _sql(f"""
        SELECT count(*) AS paired, avg(b.score - a.score) AS difference, stddev(b.score - a.score) AS spread,
            count_if(a.score > b.score)::INT AS only_a, count_if(a.score < b.score)::INT AS only_b
        FROM {_results(a)} a JOIN {_results(b)} b USING (task_id, repeat)""")
    print(json.dumps(found))


def merge(*shards):
    for number, shard in enumerate(shards):
        for part in Path(shard).rglob("*.parquet"):
            folder = "run" / part.parent.relative_to(shard)
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(part, folder / f"{number}-{part.name}")
    report("run")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
