import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline.corpus.fields import ABSENT, get_field, no_such_field
from feedline.corpus.rows import open_rows, read_rows

ROWS = [{"id": n, "pair": {"in": f"q{n}", "out": f"a{n}"}} for n in range(700)]


def test_a_dotted_key_is_a_name_or_a_path():
    both = {"a.b": "name", "a": {"b": "path"}}
    assert get_field(both, "a.b") == "name"
    assert get_field(both, "a.b", path_first=True) == "path"
    assert get_field({"a.b": "name", "a": 1}, "a.b", path_first=True) == "name"
    assert get_field({"a": {"b": "path"}}, "a.b") == "path"


def test_null_can_be_told_from_absent():
    assert get_field({"a": None}, "a", ABSENT) is None
    assert get_field({"a": None}, "a.b", ABSENT) is ABSENT


def test_a_missing_field_is_explained_where_the_path_ends():
    assert no_such_field(ROWS[0], "pair.x") == (
        'no field "pair.x" (this record has: pair.in, pair.out)'
    )
    assert no_such_field(ROWS[0], "id.x") == 'no field "id.x": "id" is a number'


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_rows_by_number_are_the_rows_in_order(tmp_path, kind):
    path = tmp_path / f"rows.{kind}"
    table = pa.Table.from_pylist(ROWS)
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    elif kind == "parquet":
        pq.write_table(table, path, row_group_size=300)
    else:
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=300)
    rows = pickle.loads(pickle.dumps(open_rows(str(path))))
    assert list(rows) == ROWS
    assert [(rows.line(n), rows[n]) for n in range(len(rows))] == list(read_rows(str(path)))
    narrow = open_rows(str(path), keys=["pair.in"])
    assert get_field(narrow[-1], "pair.in") == "q699"
