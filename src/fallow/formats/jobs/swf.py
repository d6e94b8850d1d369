"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from dataclasses import replace

import polars as pl

from fallow.formats.base import File, Format
from fallow.formats.jobs.normalise import as_history
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.files import decode
from fallow.formats.text.header import HEAD_BYTES, SURROUNDINGS
from fallow.model.cluster import Cluster
from fallow.model.jobs.history import History
from fallow.model.jobs.runs import number_siblings
from fallow.model.jobs.table import TIME, conform
from fallow.model.notices import MAX_EXAMPLES
from fallow.model.units import counted

FIELDS = 18
_ROW = r"^\s*(?:-?[0-9]{1,10}(?:\.[0-9]*)?\s+){17}-?[0-9]{1,10}(?:\.[0-9]*)?\s*$"
_POSITIONS = {
    "id": 0, "submit": 1, "wait": 2, "run": 3, "allocated": 4, "cpu_each": 5, "requested": 7, "limit": 8,
    "kib_each": 9, "status": 10, "user": 11, "group": 12, "program": 13, "queue": 14,
}  # fmt: skip
_STATES = {0: "FAILED", 1: "COMPLETED", 2: "PREEMPTED", 3: "COMPLETED", 4: "FAILED", 5: "CANCELLED"}


def _is_swf(file: File) -> bool:
    if file.options.columns:
        return False
    head = decode(file.lines[:HEAD_BYTES])
    rows = [line for line in head.split("\n") if line.strip() and not line.lstrip().startswith(";")][:20]
    has_header = re.search(r"(?m)^;\s*(Version|Computer|MaxProcs|MaxJobs|UnixStartTime):", head)
    return bool(has_header) or sum(re.match(_ROW, row) is not None for row in rows) * 2 > len(rows)


def _read_swf(file: File) -> History:
    data, rejected_rows = file.lines[:], RejectedRows(file.name)
    lines = pl.read_lines(decode(data).encode(), name="text", row_index_name="line", row_index_offset=1)
    is_row = lines["text"].str.contains(_ROW)
    header: dict[str, str] = {}
    others = lines.filter(~is_row & (lines["text"].str.strip_chars() != "")).select("line", "text")
    for line, text in others.iter_rows():
        if text.lstrip().startswith(";"):
            key, _, value = text.strip("; \t").partition(":")
            header.setdefault(key.strip().lower(), value.strip())
        elif SURROUNDINGS.match(text):
            rejected_rows.mention(line, "around the table held no job")
        else:
            count = len(text.split())
            problem = f"has {count} fields, not {FIELDS}" if count != FIELDS else "has a field that is no number"
            rejected_rows.reject([(line, problem)])
    rows = _numbers(lines.filter(is_row))
    undated = rows.filter(pl.col("submit").is_null())["line"]
    rejected_rows.reject([(line, "has no submit time") for line in undated.head(MAX_EXAMPLES)], len(undated))
    rows = _without_partial_runs(rows.drop_nulls("submit"), rejected_rows)

    origin = _header_number(header, "unixstarttime")
    if origin is None:
        rejected_rows.note("The log's header gives no UnixStartTime, so its dates count from 1 January 1970.")
    if differing := rows.filter(pl.col("allocated") != pl.col("requested")).height:
        rejected_rows.note(f"{counted(differing, 'job')} got other than the processors requested; the request is used.")
    jobs = number_siblings(conform(_jobs(rows, origin or 0)), alike_rows_differ=False)
    is_simulated = "simulator" in header.get("computer", "").lower()
    history = as_history(jobs, frozenset(["simulated_waits"] if is_simulated else []), rejected_rows)
    processors = _header_number(header, "maxprocs") or _header_number(header, "maxnodes")
    return replace(history, cluster=Cluster("header", pool={"cpus": processors}) if processors else None)


def _header_number(header: dict[str, str], key: str) -> int | None:
    number = re.match(r"\d{1,10}\b", header.get(key, ""))
    return int(number[0]) if number else None


def _numbers(lines: pl.DataFrame) -> pl.DataFrame:
    """Parses the rows' fields as integers. A negative value means unknown, and becomes null."""
    cells = lines.lazy().select("line", cells=pl.col("text").str.extract_all(r"\S+"))
    numbers = {name: pl.col("cells").list.get(at).cast(pl.Float64) for name, at in _POSITIONS.items()}
    known = {name: pl.when(number >= 0).then(number.round().cast(pl.Int64)) for name, number in numbers.items()}
    return cells.select("line", **known).collect()


def _without_partial_runs(rows: pl.DataFrame, rejected_rows: RejectedRows) -> pl.DataFrame:
    """Drops the lines for the parts of a checkpointed job, if the log also has a summary line for that job."""
    partial = pl.col("status").is_in([2, 3, 4]).fill_null(False)
    kept = rows.filter(~(partial & (~partial).any().over("id")))
    if dropped := rows.height - kept.height:
        rejected_rows.note(f"{counted(dropped, 'line')} described parts of jobs that have a summary line.")
    return kept


def _jobs(rows: pl.DataFrame, origin: int) -> pl.DataFrame:
    def positive(name: str) -> pl.Expr:
        return pl.when(pl.col(name) > 0).then(name)

    def moment(seconds: pl.Expr) -> pl.Expr:
        return ((origin + seconds) * 1000).cast(TIME)

    cpus = pl.coalesce(positive("requested"), positive("allocated"))
    left_queue = pl.col("submit") + pl.col("wait")
    return rows.select(
        job_id="id",
        user="user",
        account="group",
        partition="queue",
        name="program",
        state=pl.col("status").replace_strict(_STATES, default=None, return_dtype=pl.String),
        submit=moment(pl.col("submit")),
        start=pl.when(pl.col("run").is_not_null()).then(moment(left_queue)),
        end=moment(left_queue + pl.col("run").fill_null(0)),
        run_s="run",
        time_limit_s=positive("limit"),
        cpus=cpus,
        mem_mib=(positive("kib_each") / 1024 * cpus).round(),
        cpu_time_s=pl.col("cpu_each") * cpus,
    )


FORMAT = Format(300, _is_swf, _read_swf)
