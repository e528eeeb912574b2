"""The table of file formats."""

import pytest

from shoal import _readers
from shoal.errors import UsageError
from shoal.results import Results, read_files
from support.logs import log

TIMINGS = "op,num_gpus,bytes,time_us\nall_reduce,2,8,5.5\nall_reduce,2,16,5.6\n"
TABLE = "op_name,nccl_dtype,num_gpus,message_size,latency\nall_reduce,half,2,4,0.1\nall_reduce,half,2,8,0.1\n"


def test_a_new_format_takes_one_file_and_one_row(tmp_path, monkeypatch):
    (tmp_path / "toy_reader.py").write_text(
        "from shoal.results import Results\n"
        "def recognizes(file): return file.text.startswith('toy:')\n"
        "def read(file): return [Results(notes=[file.text])]\n"
    )
    (path := tmp_path / "run.txt").write_text("toy: 1", "utf-16")
    with pytest.raises(UsageError, match=r"run\.txt: no measurements found; expected .*nccl-tests log$"):
        read_files([path])
    monkeypatch.syspath_prepend(tmp_path)
    row = _readers.Format("results", "toy_reader", "a toy")
    monkeypatch.setattr(_readers, "FORMATS", [*_readers.FORMATS, row])
    assert read_files([path]) == [Results(notes=["toy: 1"])]
    path.write_text("something else")
    with pytest.raises(UsageError, match=r"nccl-tests log or a toy$"):
        read_files([path])


@pytest.mark.parametrize("text", [log(), TIMINGS, TABLE], ids=["log", "timings", "table"])
def test_the_content_decides_the_format_and_marks_the_file_as_results(tmp_path, text):
    (path := tmp_path / "results.dat").write_text(text)
    assert read_files([path])[0].measurements[0].operation == "all_reduce"
    assert _readers.markers_in(path)


@pytest.mark.parametrize("text", [TIMINGS, TABLE], ids=["timings", "table"])
def test_a_table_with_too_many_rows_is_refused(tmp_path, monkeypatch, text):
    (path := tmp_path / "table.csv").write_text(text)
    monkeypatch.setattr(_readers, "MAX_ROWS", 2)
    assert len(read_files([path])[0].measurements) == 2
    monkeypatch.setattr(_readers, "MAX_ROWS", 1)
    with pytest.raises(UsageError, match="more than the limit of 1 rows"):
        read_files([path])
