"""One table gives the same cases, however it is held."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalmill import Eval, UsageError
from evalmill.config import Settings
from evalmill.setup.cases import parquet_limits, read_tasks
from support.cases import read, save, workbook, write


def expected(*sources, **options):
    return [task.expected for task in read(*sources, **options)]


@pytest.mark.parametrize("text", ["2024-01-31", "2024-01-31 10:30:00"])
def test_a_date_reads_as_in_a_workbook(text):
    moment = datetime.datetime.fromisoformat(text)
    workbook({"Cases": [["input", "expected"], ["a", moment]]}).save("a.xlsx")
    frame = pd.DataFrame({"input": ["a"], "expected": [moment]})
    frame.to_parquet("a.parquet")
    rows = [
        {"input": "a", "expected": each} for each in (moment, pd.Timestamp(text), np.datetime64(text, "ns"))
    ]
    assert expected("a.xlsx", frame, "a.parquet", rows) == [text] * 6


def test_numpy_floats_read_as_in_a_frame():
    values = [np.float64(4), np.float32(4), np.float64(0.5), np.float32("nan"), 4.0]
    rows = [{"input": "a", "expected": value} for value in values]
    assert expected(rows) == ["4", "4", "0.5", None, "4.0"]


@pytest.mark.parametrize("value", [["x", "y"], ["x"], ["it's", 4]])
def test_a_cell_may_list_the_accepted_answers(value):
    rows = [{"input": "a", "expected": value}]
    pd.DataFrame(rows).to_csv("pandas.csv", index=False)
    spelt = [write(name, [{"input": "a", "expected": json.dumps(value)}]) for name in ("a.csv", "a.xlsx")]
    assert expected(write("a.jsonl", rows), "pandas.csv", *spelt) == [list(map(str, value))] * 4


@pytest.mark.parametrize(
    "text",
    ["[1, 2]", "[]", "[x, y]", '["x"] or so', "['x' 'y']", '{"a": 1}', "{'a': 1}", '[["x"]]', "[" * 5000],
)
def test_other_cells_stay_text(text):
    assert expected(write("a.csv", [{"input": "a", "expected": text}])) == [text]


def test_json_is_compared_with_data_as_pandas_writes_it():
    wanted = [{"a": 1}, {"a": None}, ["a", "b"], ["a", "b"], 5, True]
    outputs = ['{"a":2}', '{"a":null}', '["z"]', '["a","b"]', "7", "true"]
    frame = pd.DataFrame({"id": range(6), "input": "q", "expected": wanted, "output": outputs})
    frame.to_csv("a.csv", index=False)
    frame.to_json("a.jsonl", orient="records", lines=True)
    for name in ("a.csv", "a.jsonl"):
        results = Eval(name, agent="recorded", checks=["json"]).run().to_pandas().sort_values("task_id")
        assert list(results.status) == ["failed", "passed"] * 3


@pytest.mark.parametrize("text", ["What is 1 + 1?", "Say hello", "hello", "Is 1/2 small?"])
def test_strings_taken_for_paths_get_the_fix(text):
    with pytest.raises(UsageError, match=r'Eval\(\[\{"input": '):
        Eval([text], model="standin/demo").plan()


def test_an_empty_iterable_is_named_plainly():
    with pytest.raises(UsageError, match="There are no cases in what was given"):
        read(iter([]))


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, "int32"), [text])


@pytest.mark.parametrize("keeps_types", [True, False])
@pytest.mark.parametrize(("length", "count"), [(1, 300_000), (100_000, 200), (2_000_000, 20_000)])
def test_a_parquet_file_that_expands_too_far_is_refused(monkeypatch, length, count, keeps_types):
    monkeypatch.setattr(parquet_limits, "ALWAYS_ALLOWED", 2**20)
    table = pa.table({"input": repeated("x" * length, count)})
    pq.write_table(table, "a.parquet", compression="zstd", store_schema=keeps_types)
    with pytest.raises(UsageError, match=r"a\.parquet unpacks to more than 2,000 times"):
        read("a.parquet")


def test_a_prompt_that_all_rows_share_is_within_the_limit():
    table = pa.table({"input": list(map(str, range(3000))), "system": repeated("Be kind. " * 1000, 3000)})
    pq.write_table(table, "a.parquet", store_schema=False)
    assert len(read("a.parquet")) == 3000


def test_one_parquet_row_cannot_expand_without_bound():
    lists = pa.ListArray.from_arrays([0, 1, 300], repeated("x" * 2**20, 300))
    pq.write_table(
        pa.table({"input": ["a", "b"], "m": lists}), "a.parquet", compression="zstd", store_schema=False
    )
    tasks = read_tasks(["a.parquet"], Settings(), recorded=False)
    with pytest.raises(UsageError, match="unpacks to more than"):
        next(tasks)


def test_no_damaged_byte_of_a_parquet_footer_gets_past_a_usage_error():
    pq.write_table(
        pa.table({"input": ["a", "b"], "expected": [["x"], ["y"]]}), "a.parquet", store_schema=False
    )
    whole, refused = Path("a.parquet").read_bytes(), 0
    for at in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        try:
            read(save("a.parquet", whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]))
        except UsageError:
            refused += 1
    assert refused > 50


def test_a_parquet_row_group_with_more_columns_than_its_schema_is_refused():
    def split(name):
        whole = Path(name).read_bytes()
        start = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
        return whole[:start], whole[start:-8]

    pq.write_table(pa.table({"input": ["a"], "x": ["b"]}), "wide.parquet", store_schema=False)
    pq.write_table(pa.table({"input": ["a"]}), "narrow.parquet", store_schema=False)
    (pages, wide), (_, narrow) = split("wide.parquet"), split("narrow.parquet")
    groups = b"\x16\x02\x19\x1c"  # After the schema: one row, and a list of one row group.
    ends = [each.index(b"parquet-cpp") for each in (wide, narrow)]
    footer = narrow[: narrow.index(groups)] + wide[wide.index(groups) : ends[0]] + narrow[ends[1] :]
    with pytest.raises(UsageError, match=r"not a readable Parquet.*differ from its schema"):
        read(save("a.parquet", pages + footer + len(footer).to_bytes(4, "little") + b"PAR1"))
