"""CSV holds no raw terminal escapes, and ordinary text survives."""

import csv
import io
import re

import polars as pl
from helpers.priced_log import CONF, site_log
from helpers.support import run, sacct_row, write_sacct

from fallow.report.render.output import frame_csv

RAW = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
NAME, SHOWN = "a\x1b]0;title\x07\x9b2J\x7fz", r"a\x1b]0;title\x07\x9b2J\x7fz"


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_every_control_is_spelt_out_in_headers_and_in_every_kind_of_cell():
    controls = "".join(map(chr, [*range(9), *range(11, 32), *range(127, 160)]))
    frame = pl.DataFrame({NAME: [f"x{controls}"], "kind": pl.Series([NAME], dtype=pl.Categorical), "list": [[NAME]]})
    text = frame_csv(frame)
    assert not RAW.search(text)
    header, row = cells(text)
    assert (header[0], row[1]) == (SHOWN, SHOWN) and row[0].encode().decode("unicode_escape") == f"x{controls}"


def test_ordinary_text_survives():
    texts = ["one\ntwo", "one\r\ntwo", "a\tb", 'say "hi", twice', "训练-é-🚀", "C:\\x1b", "\xa0"]
    assert cells(frame_csv(pl.DataFrame({"name": texts}))) == [["name"], *([text] for text in texts)]


def test_commands_print_and_write_no_escapes(tmp_path):
    run("import", write_sacct(tmp_path / "log", [sacct_row(1, JobName=NAME)]), "--store", store := tmp_path / "store")
    query = f'SELECT name AS "{NAME}" FROM jobs'
    assert cells(run("sql", query, "--store", store, "--format", "csv").stdout) == [[SHOWN], [SHOWN]]
    assert SHOWN in cells(run("jobs", store, "--format", "csv").stdout)[1]
    log = write_sacct(tmp_path / "log", [row | {"Account": NAME} for row in site_log((0.8, 0.3, 0.6), days=1)])
    (tmp_path / "conf").write_text(CONF)
    run("price", log, "--cluster", tmp_path / "conf", "--bills", tmp_path / "bills.csv")
    assert cells((tmp_path / "bills.csv").read_text())[1][:2] == ["account", SHOWN]
