"""Query a run's results with DuckDB alone: `python data/demo/query.py RUN`."""

import sys

import duckdb

QUERY = """\
SELECT category, count(*) AS tasks, round(avg((status = 'passed')::int), 3) AS pass_rate,
       min(input || ' ' || output) FILTER (status = 'failed') AS a_failure
FROM '{results}'
GROUP BY category ORDER BY pass_rate DESC"""

if __name__ == "__main__":
    [run] = sys.argv[1:]
    query = QUERY.format(results=f"{run}/results/*.parquet".replace("'", "''"))
    print(f"\nThe results are plain Parquet. In DuckDB:\n\n{query}\n")
    print(duckdb.sql(query))
