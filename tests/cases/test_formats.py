import datetime
import gzip
import json
import zipfile
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalmill.errors import UsageError
from evalmill.records import Task, Turn
from evalmill.setup.cases import json_files
from evalmill.setup.cases.roles import Roles
from support.cases import FORMATS, read, save, workbook, write

TRICKY = ["007", "NA", "None", "1.10", "no", "null", "1e3", "2024-01-02", "TRUE", "=1+1", '"', "a,b;c\td|e"]
texts = st.sampled_from(TRICKY) | st.text(
    st.characters(exclude_categories=["Cs", "Cc", "Cn"], include_characters="\n\t\"',;"), min_size=1
).filter(str.strip)


def pairs(tasks):
    return [(task.input, task.expected) for task in tasks]


@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=25)
@given(st.lists(st.tuples(texts, texts, texts), min_size=1, max_size=5))
def test_every_format_gives_the_same_tasks(suffix, values):
    rows = [{"question": question, "answer": answer, "note": note} for question, answer, note in values]
    tasks = read(write(f"cases.{suffix}", rows))
    assert [(task.input, task.expected, task.metadata["note"]) for task in tasks] == values
    assert tasks == read(rows)


@pytest.mark.parametrize("suffix", [*FORMATS, *(f"{name}.gz" for name in FORMATS)])
def test_text_stays_text(suffix):
    rows = [{"id": text, "input": text, "expected": text} for text in TRICKY]
    tasks = read(write(f"cases.{suffix}", rows))
    assert [(task.id, task.input, task.expected) for task in tasks] == [(text,) * 3 for text in TRICKY]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "yaml", "toml", "csv", "tsv"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(suffix, packed):
    path = write(f"cases.{suffix}", [{"input": "é?", "target": "b"}])
    content = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    path = save(f"{path}.gz", gzip.compress(content)) if packed else save(path, content)
    assert pairs(read(path)) == [("é?", "b")]


def test_a_byte_order_mark_in_a_column_name_from_python():
    row = {"\ufeffinput": "a", "target": "b"}
    for source in ([row], pd.DataFrame([row]), pa.Table.from_pylist([row])):
        assert pairs(read(source)) == [("a", "b")]


def test_another_encoding_is_named_by_the_user():
    path = save("cases.csv", "input,target\ncafé,b\n".encode("cp1252"))
    with pytest.raises(UsageError, match=r"not utf-8 text, near .*caf.*--encoding cp1252"):
        read(path)
    assert pairs(read(path, encoding="cp1252")) == [("café", "b")]
    with pytest.raises(UsageError, match="not a text encoding"):
        read(path, encoding="klingon")


# JSON


def test_zero_and_false_are_real_targets_and_numbers_keep_their_spelling():
    values = ["0", "false", "1.10", "1e3", "4.0", str(2**70)]
    lines = [f'{{"input": "q", "target": {value}, "size": {value}}}' for value in values]
    for path in (save("a.jsonl", "\n".join(lines)), save("a.json", f"[{','.join(lines)}]")):
        tasks = read(path)
        assert [task.expected for task in tasks] == values
        assert [task.metadata["size"] for task in tasks] == [0, False, 1.1, 1000.0, 4.0, 2**70]


def test_only_a_line_feed_ends_a_record():
    inputs = [f"a{mark}b" for mark in "\u2028\u2029\x85"]
    assert [task.input for task in read(write("a.jsonl", [{"input": text} for text in inputs]))] == inputs


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_lone_surrogates_and_nan_as_python_writes_them(name):
    row = {"input": "a\ud835", "expected": float("nan"), "k\ud835": ["\ud835"]}
    for source in (save(name, json.dumps(row)), [row]):
        (task,) = read(source)
        assert (task.input, task.expected, task.metadata) == ("a\ufffd", None, {"k\ufffd": ["\ufffd"]})


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "text",
    [
        '{"input": "a"}\n\n{"input": "b"}',
        '[{"input": "a"}, {"input": "b"}]',
        '{\n "input": "a"\n}\n{\n "input": "b"\n}',
        '{\n"version": 1, "data": [{"input": "a"}, {"input": "b"}]}',
        '"a"\n"b"',
    ],
)
def test_json_shapes_under_either_name(name, text):
    assert [task.input for task in read(save(name, text))] == ["a", "b"]


def test_cases_keyed_by_id():
    tasks = read(save("a.json", '{"x": {"input": "a"}, "y": {"input": "b"}}'))
    assert [(task.id, task.input) for task in tasks] == [("x", "a"), ("y", "b")]


data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(data, min_size=1, max_size=6), st.integers(2, 60), st.sampled_from([None, 2]), st.booleans())
def test_json_is_the_same_wherever_its_chunks_end(monkeypatch, values, chunk, indent, wrapped):
    monkeypatch.setattr(json_files, "CHUNK", chunk)
    rows = [{"input": "q", "value": value} for value in values]
    document = {"size": 12345.678, "skip": [1, 2], "set": {"cases": rows}, "z": None} if wrapped else rows
    path = save("a.json", json.dumps(document, indent=indent))
    tasks = read(path, fields={"rows": "set.cases"} if wrapped else {})
    assert [task.metadata["value"] for task in tasks] == values


@pytest.mark.parametrize("chunk", [8, 2**20])
def test_two_lists_that_could_be_the_cases(monkeypatch, chunk):
    monkeypatch.setattr(json_files, "CHUNK", chunk)
    path = save("a.json", json.dumps({"examples": [{"input": "a"}], "test": [{"input": "b"}]}))
    with pytest.raises(UsageError, match="'examples', 'test' could each hold the cases"):
        read(path)
    assert pairs(read(path, fields={"rows": "test"})) == [("b", None)]
    with pytest.raises(UsageError, match=r"rows=tset finds no list. Its keys are 'examples', 'test'"):
        read(path, fields={"rows": "tset"})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"input": "a"}\n\n{"input": "b', r"a.jsonl, line 3, column \d+: invalid JSON"),
        ("a.json", '[{"input": "a"},\n{"input": b}]', "a.json, line 2: invalid JSON"),
        ("a.json", '[{"input": "a"},\n{"input": "b"}', "line 2: .*ends too early"),
        ("a.json", '{"a": {"b": [{"input": "a"}]}}', "--field rows=a.b"),
        ("a.json", "", "no cases in a.json"),
        ("a.yaml", "- input: a\n\texpected: b", r"a.yaml, line 2: invalid YAML.*'\\texpected: b'"),
        ("a.yaml", "input:\xa0a", "plain space"),
        ("a.yaml", "- input:\xa0a\n  expected:\xa0b", "line 1: .*plain space"),
        ("a.yaml", "input: a\ninput: b", "line 2: the key 'input' appears twice"),
        ("a.yaml", "- input: !!python/name:os.getcwd", "not a tag that cases can use"),
        ("a.yaml", "cases:\n- input: a\n- expected: b", "line 3: there is no input"),
        ("a.toml", 'input = "a"\nid = 007', "a.toml: invalid TOML.*'id = 007'"),
        ("a.csv", "input,expected\na, b,c", "a.csv, line 2: 3 cells"),
        ("a.csv", 'input,expected\n"a\nb",c\n"d,e\nf,g', "a.csv, line 4: a quoted cell"),
        ("a.csv", "input,expected\na,b\nTotal: 1", "line 3: only 1 of 2 cells"),
        ("a.csv", "input,input\na,b", "two columns are named 'input'"),
        ("a.csv.gz", "input\na", "not a whole gzip file"),
        ("a.xlsx", "input\na", "not a readable xlsx"),
        ("a.parquet", "input\na", "not a readable Parquet"),
        ("a.docx", "input\na", "cannot tell how to read it"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(name, text, message):
    with pytest.raises(UsageError, match=message):
        read(save(name, text))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "yaml", "toml", "csv", "tsv"])
@settings(max_examples=60)
@given(st.integers(0, 200), st.integers(0, 9), st.text('{}[]",:\n\t -&*!#\\1a=.\0', max_size=4))
def test_damage_is_read_or_refused_but_never_crashes(suffix, at, length, insert):
    text = write(f"a.{suffix}", [{"id": n, "input": "q", "ideal": ["a", "b"]} for n in "xy"]).read_text()
    at %= len(text)
    try:
        assert all(task.input for task in read(save(f"a.{suffix}", text[:at] + insert + text[at + length :])))
    except UsageError as error:
        assert f"a.{suffix}" in str(error)


# YAML and TOML


def test_unquoted_scalars_keep_their_spelling():
    spelt = ["007", "1.10", "no", "NA", "True", "12:30", "2024-01-02", "0x1F", "1_000", "+1", ".5", "0"]
    text = "".join(f"- {{id: {one}, input: {one}, expected: [{one}]}}\n" for one in spelt)
    tasks = read(save("a.yaml", text))
    assert [(task.id, task.input, task.expected) for task in tasks] == [(one, one, [one]) for one in spelt]
    assert {type(task.input) for task in tasks} == {str}
    assert pairs(read(save("a.toml", "input = 2024-01-02\nexpected = 1.10"))) == [("2024-01-02", "1.10")]


def test_yaml_data_is_typed_only_where_it_is_plainly_not_text():
    text = "input: a\nenvironment_data: {t: 0.70, n: 3, on: True, zip: 007, country: no, q: '3'}"
    wanted = {"t": 0.7, "n": 3, "on": True, "zip": "007", "country": "no", "q": "3"}
    assert read(save("a.yaml", text))[0].context == {"environment_data": wanted}


def test_yaml_anchors_merges_and_documents():
    text = "- &a {input: a, category: x}\n- {<<: *a, input: b}\n---\ninput: c\n---\n"
    tasks = read(save("a.yaml", text))
    assert [(task.input, task.category) for task in tasks] == [("a", "x"), ("b", "x"), ("c", None)]


# CSV


@pytest.mark.parametrize(
    "text",
    [
        "Question;Answer\na, b;1,5\n",
        "question\tanswer\na, b\t1,5\n",
        'sep=;\nquestion;answer\n"a, b";1,5\n',
        'question, answer\n"a, b", "1,5"\n',
        'Prompt\n\nExported,today\n\n question ,answer,\n,,\n"a, b","1,5",\n,,\n',
        '# note\nquestion,answer\r"a, b","1,5"\rquestion,answer\r',
        'question,answer\n"a, b","1,5"\nTotal,"1,5"\n',
        ',question,answer,notes\n0,"a, b","1,5"\n',
    ],
)
def test_csv_as_people_save_it(text):
    assert pairs(read(save("a.csv", text))) == [("a, b", "1,5")]


def test_spaces_after_separators_are_dropped_although_quoted_cells_have_none():
    path = save("a.csv", 'id, question, answer\n1,"a, b", c\n2,"d, e", f')
    assert pairs(read(path)) == [("a, b", "c"), ("d, e", "f")]


def test_a_recorded_row_that_was_cut_off_is_not_an_empty_answer():
    with pytest.raises(UsageError, match="line 3: only 2 of 3 cells"):
        read(save("a.csv", "input,expected,output\na,b,\nc,d"), recorded=True)


def test_a_tsv_that_quotes_nothing():
    path = save("a.tsv", 'input\ttarget\n"Hi" she said\t5"\n')
    assert pairs(read(path)) == [('"Hi" she said', '5"')]


def test_cells_that_spell_json():
    messages = [{"role": "user", "content": "a"}]
    row = {"input": json.dumps(messages), "expected": "[1]", "metadata": '{"category": "c"}', "tags": "x, y"}
    (task,) = read(write("a.csv", [row]))
    assert (task.input, task.expected, task.category, task.tags) == (messages, "[1]", "c", ("x", "y"))


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(
    "options",
    [
        {"fields": {"input": 1, "expected": 3}},
        {"columns": ("question,choice,answer",)},
        {"template": "{1}", "fields": {"expected": "3"}},
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(name, options):
    rows = [["What does stdin carry?", "input", "output"], ["b", "query", "y"]]
    workbook({"a": rows}).save(name) if name == "a.xlsx" else save(name, "\n".join(map(",".join, rows)))
    assert pairs(read(name, **options)) == [("What does stdin carry?", "output"), ("b", "y")]
    with pytest.raises(UsageError, match=r"found no header.*--field input=1"):
        read(name)


def test_without_a_header_what_is_ambiguous_is_refused():
    by_position = {"fields": {"input": "1", "expected": "2"}}
    for text in ("a;b\nc, d;e", 'a, b\n"c, d", e'):
        assert pairs(read(save("a.csv", text), **by_position)) == [("a", "b"), ("c, d", "e")]
    for text, message in (("Report,\n\na,b", "looks like a title"), ("a;1,5\nb;2,5", "',' or by ';'")):
        with pytest.raises(UsageError, match=message):
            read(save("a.csv", text), **by_position)


def test_positions_never_make_a_case_of_a_header():
    by_position = {"fields": {"input": "1", "expected": "2"}}
    assert pairs(read(save("a.csv", "question,answer\na,b"), **by_position)) == [("a", "b")]
    for header in ("question,reply", "0,1"):
        with pytest.raises(UsageError, match="may be a header"):
            read(save("a.csv", f"{header}\na,b"), **by_position)
    with pytest.raises(UsageError, match="no column 0: its columns count from 1"):
        read(save("a.csv", "a,b"), fields={"input": "0"})


# Workbooks


def test_cells_read_as_excel_shows_them():
    cells = [
        (4.0, "General"),
        (0.1 + 0.2, "General"),
        (7, "000"),
        (1.1, "0.00"),
        (0.07, "0%"),
        (3.14159, "0.0"),
    ]
    cells += [(True, "General"), (datetime.date(2024, 1, 2), "yyyy-mm-dd"), ("a_x000D_b", "@")]
    book = workbook({"a": [["input", "expected"], *(["q", value] for value, _ in cells)]})
    for row, (_, number_format) in enumerate(cells, 2):
        book["a"].cell(row, 2).number_format = number_format
    book.save("a.xlsx")
    shown = ["4", "0.3", "007", "1.10", "7%", "3.14159", "TRUE", "2024-01-02", "a\rb"]
    assert [task.expected for task in read("a.xlsx")] == shown


def test_every_visible_sheet_with_cases_is_read(capsys):
    book = workbook({"Notes": [["Read me"]], "A": [["input"], ["a"]], "B": [["input"], ["b"]], "Empty": []})
    book.copy_worksheet(book["A"]).sheet_state = "hidden"
    book.save("a.xlsx")
    assert [task.input for task in read("a.xlsx")] == ["a", "b"]
    assert "Skipped a.xlsx, sheet 'Notes'" in capsys.readouterr().err
    assert [task.input for task in read("a.xlsx", fields={"rows": "b"})] == ["b"]


def test_a_merged_cell_belongs_to_all_its_rows():
    book = workbook({"a": [["input", "category"], ["a", "x"], ["b"], ["c"]]})
    book["a"].merge_cells("B2:B3")
    book.save("a.xlsx")
    assert [task.category for task in read("a.xlsx")] == ["x", "x", None]


def test_each_sheet_has_its_own_merged_cells():
    rows = [["input", "category"], ["a", "x"], ["b"]]
    book = workbook({"Plain": rows, "R&D": rows})
    book["R&D"].merge_cells("B2:B3")
    book.save("a.xlsx")
    assert [task.category for task in read("a.xlsx")] == ["x", None, "x", "x"]


def test_a_formula_with_no_value_is_not_an_empty_cell():
    workbook({"a": [["input", "expected"], ["a", "=1+1"]]}).save("a.xlsx")
    with pytest.raises(UsageError, match="cell B2: the formula has never been computed"):
        read("a.xlsx")


# Typed tables and Python


def test_nan_is_missing_and_whole_floats_are_whole():
    columns = {"input": ["a", "b", "c"], "id": [1.0, 2.0, 3.0], "target": [float("nan"), 4.0, 0.1]}
    frame = pd.DataFrame(columns).astype({"target": "float32"})
    frame.to_parquet("a.parquet")
    for source in ("a.parquet", frame, pa.table(columns), frame.convert_dtypes()):
        assert [(task.id, task.expected) for task in read(source)] == [("1", None), ("2", "4"), ("3", "0.1")]


def test_a_frame_with_mixed_columns_and_a_named_index():
    frame = pd.DataFrame({"id": ["x", "y"], "input": ["a", "b"], "target": [1, "one"], "at": [pd.NaT] * 2})
    tasks = read(frame.set_index("id"))
    assert [(task.id, task.expected, task.metadata) for task in tasks] == [
        ("x", "1", {"at": None}),
        ("y", "one", {"at": None}),
    ]
    assert [task.input for task in read(frame["input"])] == ["a", "b"]


def test_nested_and_exotic_parquet_columns():
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:image/png,x"}}]
    row = {"input": [{"role": "user", "content": parts}], "target": Decimal("1.10"), "on": datetime.date.min}
    (task,) = read(write("a.parquet", [row]))
    assert (task.input, task.expected, task.metadata) == (row["input"], "1.10", {"on": "0001-01-01"})


def test_python_values_of_many_kinds():
    @dataclass
    class Case:
        question: str

    given_task = Task("c", expected=3, turns=(Turn("c"), Turn("d")), context={"n": {1}})
    tasks = read(iter(["a", Case("b"), given_task, namedtuple("Row", "prompt")("d")]))
    assert [task.input for task in tasks] == ["a", "b", "c", "d"]
    assert (tasks[2].expected, tasks[2].turns, tasks[2].context) == ("3", given_task.turns, {"n": [1]})
    assert given_task.id == ""
    with pytest.raises(UsageError, match="item 2: a case cannot be of type object"):
        read(["a", object()])


# Limits


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("suffix", ["json", "jsonl", "yaml", "toml"])
def test_deep_nesting_is_refused(suffix, depth):
    nest = "[" * depth + "]" * depth
    text = f'input = "a"\nx = {nest}' if suffix == "toml" else f'{{"input": "a", "x": {nest}}}'
    with pytest.raises(UsageError, match="more than 100 levels"):
        read(save(f"a.{suffix}", text))


def test_a_python_value_that_holds_itself_is_refused():
    row = {"input": "a"}
    row["self"] = row
    with pytest.raises(UsageError, match=r"item 1: .*more than 100 levels"):
        read([row])


def test_yaml_aliases_cannot_multiply_without_bound():
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(UsageError, match="aliases expand the file"):
        read(save("a.yaml", "\n".join(["input: a", "l0: &l0 x", *levels])))


def test_compressed_files_cannot_grow_without_bound():
    spaces = b" " * 2**20 + b"\n"
    with pytest.raises(UsageError, match="unpacks to more than 500 times"):
        read(save("a.json.gz", gzip.compress(spaces) * 2000))
    workbook({"a": [["input"], ["a"]]}).save("a.xlsx")
    with zipfile.ZipFile("a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", spaces * 65)
    with pytest.raises(UsageError, match="unpacks to more than 500 times"):
        read("a.xlsx")


def test_an_endless_case_is_refused():
    with pytest.raises(UsageError, match="larger than 64 MB"):
        read(save("a.jsonl", b'{"input": "' + b"a" * 2**26))


def test_a_note_beside_the_table_is_kept_and_one_far_away_is_refused():
    book = workbook({"a": [["input", "expected"], ["a", "b", None, "note"], ["c"]]})
    book.save("a.xlsx")
    assert [task.metadata for task in read("a.xlsx")] == [{"column 4": "note"}, {}]
    book["a"]["XFD50000"] = "x"
    book.save("a.xlsx")
    with pytest.raises(UsageError, match="row 50000: there is a value beyond column 1024"):
        read("a.xlsx")


@pytest.mark.parametrize("line", ["{}a = 1", "[{}a]", "x = {{b = 1, {}a = 1}}"])
@pytest.mark.parametrize("part", ["a.", "a . ", '"a".', "'a'."])
def test_a_toml_key_of_endless_parts_is_refused_unparsed(line, part):
    with pytest.raises(UsageError, match="more than 100 levels"):
        read(save("a.toml", line.format(part * 1000) + "\nnot TOML"))


def test_a_number_too_long_to_print_is_refused():
    for source in (save("a.toml", "input = 0x" + "f" * 5000), [{"input": "a", "n": 10**5000}]):
        with pytest.raises(UsageError, match="a number is too long"):
            read(source)


def test_short_rows_cannot_stand_for_endless_cells():
    with pytest.raises(UsageError, match="line 2: only 2 of 2001 cells"):
        read(save("a.csv", "input" + "," * 2000 + "\na,b\n"))


def test_the_first_of_several_merged_yaml_mappings_decides():
    [task] = read(save("a.yaml", "<<: [{input: a}, {input: b, expected: c}]"))
    assert (task.input, task.expected) == ("a", "c")


def test_each_key_of_a_large_object_is_looked_at_once(monkeypatch):
    looked_at, has_input = [], Roles.has_input
    monkeypatch.setattr(
        Roles, "has_input", lambda self, keys: looked_at.extend(keys) or has_input(self, keys)
    )
    monkeypatch.setattr(json_files, "CHUNK", 64)
    members = "".join(f'"k{n}": 1, "data": 1, ' for n in range(300))
    assert len(read(save("a.json", f'{{{members}"cases": [{{"input": "a"}}]}}'))) == 1
    assert len(looked_at) < 3000
