"""A file as people really save it gives the clean file's result, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
from datetime import UTC, datetime

import polars as pl
import pytest
import zstandard
from helpers.support import CAPTURES, T0, refusal, run, run_json, sacct_row, write_sacct

CSV = (
    "job_id,user,state,submit_time,start_time,end_time,time_limit_s,num_gpus,name\n"
    "1,u1,COMPLETED,2026-01-13 08:00:05,2026-01-13 08:10:05,2026-01-13 14:10:35,86400,2,café\n"
    "2,u2,FAILED,2026-01-02 09:00:07,2026-01-02 09:00:09,2026-01-02 09:30:09,3600,1,b\n"
    "3,u1,TIMEOUT,2026-01-03 23:00:11,2026-01-04 01:00:11,2026-01-04 02:00:11,3600,8,c\n"
)
SWF = "; MaxProcs: 8\n; UnixStartTime: 1000000000\n1 0 5 60 2 -1 -1 4 90 -1 1 7 3 -1 1 -1 -1 -1\n"
LOGS = {
    "csv": CSV,
    "swf": SWF,
    **{name: (CAPTURES / "slurm-24.11" / name).read_text(errors="replace") for name in ("sacct-P-X.txt", "sacct.json")},
}


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.txt", text)
    return buffer.getvalue()


def quoted(text):
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(csv.reader(io.StringIO(text)))
    return buffer.getvalue()


def dates(spelling):
    def respell(found):
        return datetime.fromisoformat(found[0]).replace(tzinfo=UTC).strftime(spelling)

    return lambda text: re.sub(r"2026-\S+ [\d:]+", respell, text)


ANY_FORMAT = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "prompts": lambda text: (
        f"[ops@login1 ~]$ sacct -P -o JobID,User,State,Submit,Start,End,JobName\n{text}[ops@login1 ~]$ \n"
    ),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "zip": zipped,
    "joined to itself": lambda text: text + text,
}
TABLES = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": quoted,
    "title": lambda text: f"Jobs, January\nExported by the ops team\n\n{text}",
    "empty cells": lambda text: text + ",,,,,,,,\n",
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "capitals": lambda text: text[:77].upper().replace("_", " ") + text[77:].replace("FAILED", "failed"),
    "day first": dates("%d/%m/%Y %H:%M:%S"),
    "month first": dates("%-m/%-d/%y %I:%M:%S %p"),
    "dots": dates("%d.%m.%Y %H:%M:%S"),
    "month names": dates("%d %b %Y %H:%M:%S"),
    "as date prints them": dates("%a %b %e %H:%M:%S %Y"),
    "year first": dates("%Y/%m/%d %H:%M:%S"),
    "ISO with a zone": dates("%Y-%m-%dT%H:%M:%S.000Z"),
    "Unix seconds": dates("%s"),
    "Unix milliseconds": dates("%s000"),
    "numbers with points": lambda text: text.replace("86400,2", "86400.0,2.0"),
    "ids with points": lambda text: re.sub(r"(?m)^(\d),", r"\1.0,", text),
    "decimal commas": lambda text: text.replace(",", ";").replace("86400", "86.400,0"),
    "thousands": lambda text: text.replace("86400", '"86,400"'),
}


def saved(tmp_path, content):
    (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / "log"


def test_the_clean_files_have_the_right_values(tmp_path):
    first = next(job for job in run_json("jobs", saved(tmp_path, CSV)) if job["job_id"] == "1")
    wanted = {
        "submit": "2026-01-13T08:00:05Z",
        "wait_s": 600,
        "run_s": 21630,
        "time_limit_s": 86400,
        "gpus": 2,
        "cpus": None,
    }
    assert first | wanted == first and first["name"] == "café"
    (job,) = run_json("jobs", saved(tmp_path, SWF))
    assert job | {"start": "2001-09-09T01:46:45Z", "cpus": 4, "run_s": 60, "user": "7", "state": "COMPLETED"} == job


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("change", ANY_FORMAT)
def test_any_format_survives(log, change, tmp_path):
    clean = run_json("jobs", saved(tmp_path, LOGS[log]))
    result = run("jobs", saved(tmp_path, ANY_FORMAT[change](LOGS[log])), "--format", "json")
    assert json.loads(result.stdout) == clean and "warning" not in result.stderr


@pytest.mark.parametrize("change", TABLES)
def test_a_table_survives(change, tmp_path):
    clean = run_json("jobs", saved(tmp_path, CSV))
    result = run("jobs", saved(tmp_path, TABLES[change](CSV)), "--format", "json")
    assert json.loads(result.stdout) == clean and "warning" not in result.stderr


def test_offsets_and_zones(tmp_path):
    log = saved(
        tmp_path, "id,submit\n1,2026-01-01T12:00:00+05:30\n2,2026-01-01 12:00:00 -0800\n3,2026-01-01 12:00:00\n"
    )
    submits = {job["job_id"]: job["submit"][11:] for job in run_json("jobs", log, "--timezone", "Asia/Tokyo")}
    assert submits == {"1": "06:30:00Z", "2": "20:00:00Z", "3": "03:00:00Z"}
    assert "Europe/Oslo" in refusal("jobs", log, "--timezone", "Mars/Olympus")


def test_standard_input_and_parquet(tmp_path):
    clean = run_json("jobs", saved(tmp_path, CSV))
    assert run_json("jobs", "-", stdin=CSV) == clean
    typed = pl.read_csv(CSV.encode(), try_parse_dates=True).with_columns(
        pl.col("start_time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        pl.col("num_gpus").cast(float),
        time_limit_s=pl.duration(seconds="time_limit_s"),
    )
    typed.write_parquet(tmp_path / "typed")
    assert run_json("jobs", tmp_path / "typed") == clean


@pytest.mark.parametrize("form", ["csv", "json"])
def test_its_own_output_reads_back(form, tmp_path):
    for source in (
        CAPTURES / "slurm-24.11/sacct-P-ALL.txt",
        write_sacct(tmp_path / "in", [sacct_row(1, JobName="=1+1")]),
    ):
        assert run_json("jobs", saved(tmp_path, run("jobs", source, "--format", form).stdout)) == run_json(
            "jobs", source
        )


def test_mapped_columns(tmp_path):
    log = saved(tmp_path, f"Nr;Queued On;Began;Minutes;Cards\n5;{T0};{T0 + 60};90;4\n")
    assert "--map" in refusal("jobs", log)
    mapping = [
        "--map",
        "job_id=Nr,submit=queued on",
        "--map",
        "start=Began",
        "--map",
        "run_min=Minutes",
        "--map",
        "gpus=Cards",
    ]
    (job,) = run_json("jobs", log, *mapping)
    assert (job["job_id"], job["wait_s"], job["run_s"], job["end"], job["gpus"]) == (
        "5",
        60,
        5400,
        "2026-01-01T01:31:00Z",
        4,
    )
    assert "'Nope'" in refusal("jobs", log, *mapping, "--map", "user=Nope")
    assert "unknown field 'colour'" in refusal("jobs", log, *mapping, "--map", "colour=Nr")


@pytest.mark.parametrize("time", ["13/01/2026 10:00:00", "Jan 2026 10:00:00", "5 Jan 10:00:00", "Monday 10:00:00"])
def test_no_part_of_a_date_is_made_up(time, tmp_path):
    log = saved(tmp_path, f"id,submit\n1,01/02/2026 10:00:00\n2,{time}\n")
    assert [job["job_id"] for job in run_json("jobs", log, "--date-order", "mdy")] == ["1"]


def test_ambiguous_dates_and_numbers_are_not_guessed(tmp_path):
    log = saved(tmp_path, "id,submit\n1,01/02/2026 10:00:00\n")
    assert re.search("line 2.*01/02/2026.*--date-order", refusal("jobs", log))
    assert run_json("jobs", log, "--date-order", "dmy")[0]["submit"].startswith("2026-02-01")
    assert run_json("jobs", log, "--date-order", "mdy")[0]["submit"].startswith("2026-01-02")
    assert re.search("line 2.*3.600.*thousands", refusal("jobs", saved(tmp_path, f"id;submit;run_s\n1;{T0};3.600\n")))


@pytest.mark.parametrize(("limit", "unit"), [(120, "minutes"), (7200, "seconds")])
def test_a_limit_without_a_unit_gets_the_one_that_fits(limit, unit, tmp_path):
    result = run("jobs", saved(tmp_path, f"id,submit,run_s,limit\n1,{T0},7000,{limit}\n"), "--format", "json")
    assert json.loads(result.stdout)[0]["time_limit_s"] == 7200 and f"read as {unit}" in result.stderr


def test_rejected_rows_are_counted_with_lines_and_reasons(tmp_path):
    faults = [{"Start": "soon"}, {"End": T0 - 5}, {"ElapsedRaw": "-7"}, {"AllocTRES": "cpu=x"}, {"Submit": ""}]
    path = write_sacct(tmp_path / "log", [sacct_row(n, **fault) for n, fault in enumerate([{}, *faults, {}, {}])])
    path.write_text(path.read_text() + "99|u1|a1|gp")
    result = run("jobs", path, "--format", "json")
    assert [job["job_id"] for job in json.loads(result.stdout)] == ["0", "6", "7", "5"]
    assert "Rejected 5 rows" in result.stderr
    for reason in (
        "3: start 'soon' is not a time",
        "4: end",
        "5: run_s '-7'",
        "6: alloc_tres",
        "10: has 4 fields, not 13",
    ):
        assert f"line {reason}" in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Dear colleague,\nplease find attached\n", "no header"),
        (gzip.compress(CSV.encode())[:-20], "cut short"),
        (zstandard.compress(CSV.encode())[:-5], "cut short"),
        (LOGS["sacct.json"][:5000], "cut short"),
        (b"PAR1 not really", "Parquet"),
        (CSV.encode("utf-16-le"), "byte-order mark"),
        (CSV.replace(",café", ',"café'), "line 2: a quote opens"),
        ("JobID|Submit\n1|never\n", "none of its 1 row"),
        ('{"jobs": [], "errors": [{"description": "Access denied"}]}', "Access denied"),
        (CSV + CSV.replace("user,state", "state,user"), "line 5: here the header changes"),
        ("NodeName=g1 CPUs=4\n", "--cluster"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_refused_with_the_cause(content, cause, tmp_path):
    assert cause in refusal("jobs", saved(tmp_path, content))


def test_a_duration_with_one_colon_is_flagged(tmp_path):
    assert "minutes:seconds" in run("jobs", saved(tmp_path, f"id,submit,elapsed\n1,{T0},1:30\n")).stderr


def test_an_exports_columns_are_checked_against_what_they_hold(tmp_path):
    rows = "".join(f"{job_id},{T0},{T0},{T0 + 600},06:00:00,g[1-2]\n" for job_id in ("7", "7.batch", "7.0"))
    result = run(
        "jobs", saved(tmp_path, f"job_id,submit_time,start_time,end_time,walltime,nodes\n{rows}"), "--format", "json"
    )
    assert [(job["run_s"], job["nodes"]) for job in json.loads(result.stdout)] == [(600, 2)]
    assert "36 times end minus start" in result.stderr
