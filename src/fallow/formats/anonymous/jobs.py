"""sacct's output, rewritten with aliases. A column that is not named here is dropped."""

import base64
import gzip
import re
import zlib
from collections.abc import Callable
from functools import partial

import msgspec
import polars as pl

from fallow.formats.jobs.accounted_use import JOBSTATS_CODE, JobstatsNode, decode_jobstats
from fallow.formats.jobs.fields import Dialect
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.delimited import split_delimited
from fallow.formats.text.header import find_shape
from fallow.model.notices import Notice
from fallow.model.options import ReadOptions
from fallow.slurm.aliases import UNREADABLE, Aliases, Kind
from fallow.slurm.ids import STATES, parse_state
from fallow.slurm.sacct import DELIMITER
from fallow.slurm.submit_line import read_submit_line
from fallow.slurm.vocabulary import NUMBER

_ID = r"[0-9]+(?:_[0-9]+|_\[[0-9,:%.-]*\]?|\+[0-9]+)?(?:\.(?:batch|extern|interactive|[0-9]+(?:\+[0-9]+)?))?"
_FIGURES = (
    "ExitCode Submit Eligible Start End ElapsedRaw Suspended Timelimit TimelimitRaw Priority NNodes AllocCPUS ReqCPUS "
    "ReqMem NTasks TotalCPU MaxRSS"
).split()
# Columns that are kept as they are, but only if they match these patterns: free text can spill into any column.
_FORMS = {
    **dict.fromkeys(("JobID", "JobIDRaw"), _ID),
    **dict.fromkeys(_FIGURES, f"{NUMBER}|Unknown|None|UNLIMITED|Partition_Limit|INVALID"),
}
_SORTED: dict[str, Kind] = {"User": "user", "Account": "account", "Partition": "partition", "QOS": "qos"}
_DAMAGED_SUMMARY = "JS1:" + "A" * 20


class _Node(JobstatsNode, omit_defaults=True):
    """Adds the figures that Fallow does not read, but that an anonymised summary keeps."""

    cpus: float | None = None
    total_memory: float | None = None


class _Summary(msgspec.Struct, omit_defaults=True):
    gpus: float | None = None
    total_time: float | None = None
    nodes: dict[str, _Node] = {}


def anonymous_jobs(data: bytes, aliases: Aliases) -> tuple[bytes, tuple[Notice, ...]]:
    """The anonymised sacct output, and notices about unreadable rows, which are left out."""
    rules, rejected_rows = _rules(aliases), RejectedRows("sacct")
    shape = find_shape(data, ReadOptions(), rejected_rows)
    positions = {name: at for at, name in enumerate(shape.names) if name in _FORMS or name in rules}
    table = split_delimited(data, shape.body_offset(data), shape, Dialect(positions, from_slurm=True), rejected_rows)
    cells = pl.col(list(positions)).str.strip_chars()
    table = table.sort("line").select(pl.when(cells != "").then(cells).name.keep())
    # Aliases must sort as the real names do, because replays break ties by name.
    for column, kind in _SORTED.items():
        if column in positions:
            aliases.number_first(kind, table[column].drop_nulls().unique().str.split(",").explode().sort())
    columns = (_checked(name) if name in _FORMS else _rewritten(table[name], rules[name]) for name in positions)
    table = table.select(columns)
    text = table.write_csv(separator=DELIMITER, line_terminator=f"{DELIMITER}\n", quote_style="never")
    return text.encode(), rejected_rows.close(table.height)


def _rules(aliases: Aliases) -> dict[str, Callable[[str], str]]:
    return {
        "Cluster": partial(aliases.name, "cluster"),
        "User": partial(aliases.name, "user"),
        "Account": partial(aliases.name, "account"),
        "Partition": partial(aliases.names, "partition"),
        "QOS": partial(aliases.names, "qos"),
        "Reservation": partial(aliases.name, "reservation"),
        "State": lambda text: state if (state := parse_state(text)) in STATES else UNREADABLE,
        "Flags": aliases.words,
        "NodeList": aliases.hosts,
        **dict.fromkeys(("ReqTRES", "AllocTRES", "TRESUsageInTot"), aliases.tres),
        "Exclusive": aliases.words,
        "SubmitLine": partial(_submit_line, aliases),
        "Constraints": aliases.features,
        "AdminComment": partial(_jobstats, aliases),
        "JobName": aliases.job_name,
    }


def _checked(name: str) -> pl.Expr:
    fits = pl.col(name).str.contains(f"^(?:{_FORMS[name]})$")
    return pl.when(~fits).then(pl.lit(UNREADABLE)).otherwise(name).alias(name)


def _rewritten(column: pl.Series, rule: Callable[[str], str]) -> pl.Series:
    new = {text: rule(text) for text in column.drop_nulls().unique(maintain_order=True)}
    return column.replace_strict(new, default=None, return_dtype=pl.String)


def _submit_line(aliases: Aliases, line: str) -> str:
    if not (found := read_submit_line(line)):
        return ""
    return found._replace(partitions=found.partitions and aliases.names("partition", found.partitions)).line()


def _jobstats(aliases: Aliases, comment: str) -> str:
    """Keeps only a comment's Jobstats summary, and aliases the node names inside its compressed text."""
    if not (code := re.search(JOBSTATS_CODE, comment)):
        return ""
    try:
        summary = decode_jobstats(code[1], _Summary)
    except (ValueError, zlib.error):
        return _DAMAGED_SUMMARY
    for node in summary.nodes.values():
        for by_gpu in (node.gpu_total_memory, node.gpu_used_memory, node.gpu_utilization):
            for key in [key for key in by_gpu if not key.isdecimal()]:
                by_gpu[aliases.name("name", key)] = by_gpu.pop(key)
    summary.nodes = {aliases.name("node", name): node for name, node in summary.nodes.items()}
    return "JS1:" + base64.b64encode(gzip.compress(msgspec.json.encode(summary), mtime=0)).decode()
