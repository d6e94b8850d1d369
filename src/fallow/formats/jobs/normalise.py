"""From a table of text, with a column for each field, to the job table."""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import or_

import polars as pl

from fallow.formats.jobs.accounted_use import with_accounted_use
from fallow.formats.jobs.fields import Dialect
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.jobs.resources import read_resources
from fallow.formats.jobs.slurm_database import in_sacct_notation
from fallow.formats.jobs.steps import with_step_use
from fallow.formats.jobs.timing import NOT_PLACED, with_timing
from fallow.formats.text.values import Cells, parse_number
from fallow.model.jobs.history import History, Trait
from fallow.model.jobs.runs import merge_runs, number_siblings
from fallow.model.jobs.table import ACCOUNTED_USE, conform, has
from fallow.model.options import ReadOptions
from fallow.model.units import counted
from fallow.slurm.ids import JOB_ID, STATES, STEP_ID, count_array_tasks, parse_state
from fallow.slurm.sacct import SAVE_COMMAND
from fallow.slurm.submit_line import read_submit_line

_TEXT_FIELDS = (
    "job_id", "job_id_raw", "cluster", "user", "account", "partition", "qos", "name", "exit_code", "node_list",
    "reservation", "alloc_tres", "req_tres", "constraints",
)  # fmt: skip
_SUBMISSION = pl.Struct(
    {
        "partitions": pl.String(),
        "throttle": pl.Int64(),
        "dependency": pl.String(),
        "exclusive": pl.Boolean(),
        "requeues": pl.Boolean(),
    }
)


def normalise(table: pl.DataFrame, dialect: Dialect, rejected_rows: RejectedRows, options: ReadOptions) -> History:
    return as_history(job_rows(table, dialect, rejected_rows, options), dialect.traits, rejected_rows)


def job_rows(table: pl.DataFrame, dialect: Dialect, rejected_rows: RejectedRows, options: ReadOptions) -> pl.DataFrame:
    """The rows in the job table's schema. A run may still appear more than once."""
    if "nodes" in table.columns and table["nodes"].head(1000).str.contains(r"^[A-Za-z].*[0-9]").any():
        # In some exports, the column "nodes" holds node names and not a count.
        table = table.drop("nodes") if "node_list" in table.columns else table.rename({"nodes": "node_list"})
    table = _without_decimal_points(table, dialect)
    if dialect.from_database:
        table = in_sacct_notation(table, rejected_rows, options)
    table = _without_steps(with_step_use(table), dialect, rejected_rows)
    cells = Cells(table, rejected_rows)
    if dialect.from_slurm and "job_id" in cells and not dialect.from_fallow:
        is_id = cells.text("job_id").str.contains(f"^{JOB_ID}$").fill_null(False)
        # Other schedulers' exports may use sacct's column names with ids of their own.
        if is_id.sum() * 2 > len(is_id):
            cells.fault(~is_id, "job_id", "is not a job id")
    if dialect.from_slurm and "job_id_raw" in cells:
        # A spreadsheet may round ids to 1.23E+07, which would make different jobs look like one.
        raw = cells.text("job_id_raw")
        cells.fault(raw.cast(pl.UInt64, strict=False).is_null() & raw.is_not_null(), "job_id_raw", "is not a job id")
    # Parsing resources is mostly Python's work and parsing times mostly Polars', so the two overlap well.
    with ThreadPoolExecutor(1) as pool:
        resources = pool.submit(read_resources, cells, dialect)
        jobs = with_timing(_descriptions(cells, dialect), cells, dialect, options).hstack(resources.result())
    jobs = jobs.with_columns(
        job_id=pl.coalesce("job_id", "job_id_raw"),
        node_list=pl.when(pl.col("node_list") != NOT_PLACED).then("node_list"),
        # Without its steps, as under `sacct -X`, a job's CPU time reads 0.
        cpu_time_s=pl.when((pl.col("cpu_time_s") > 0).any() & pl.col("end").is_not_null()).then("cpu_time_s"),
    )
    jobs = with_accounted_use(jobs, cells, options)
    if "submit_line" in cells:
        jobs = _with_submission(jobs, cells)
    if dialect.from_slurm:
        jobs = _with_slurm_ids(jobs, cells)
    if dialect.from_fallow:
        jobs = _with_own_columns(jobs, cells)
    jobs = _noting_absent_gpus(conform(cells.without_faults(jobs)), cells)
    if not (dialect.from_slurm or dialect.from_fallow) or not has(jobs, "job_id"):
        jobs = number_siblings(jobs, alike_rows_differ=dialect.tasks_share_ids)
    if len(unknown := jobs["state"].filter(~jobs["state"].is_in(STATES)).unique().sort()):
        rejected_rows.note("Some states are not Slurm's, and count as neither success nor failure.", *unknown.head(5))
    return jobs


def as_history(rows: pl.DataFrame, traits: frozenset[Trait], rejected_rows: RejectedRows) -> History:
    jobs = merge_runs(rows)
    if jobs.height < rows.height:
        rejected_rows.note(f"{counted(rows.height - jobs.height, 'row')} repeated a run; each run counts once.")
    return History(jobs, traits=traits, sources=(rejected_rows.source,), notices=rejected_rows.close(jobs.height))


def _without_decimal_points(table: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """Turns ids saved as floats (`12.0`) back into `12`. In sacct `12.0` is a step, but steps have no user."""
    if dialect.from_slurm and ("user" not in table.columns or table["user"].has_nulls()):
        return table
    names = [name for name in ("job_id", "job_id_raw", "user", "account", "partition") if name in table.columns]
    floats = [n for n in names if table[n].head(1).str.ends_with(".0").any() and table[n].str.ends_with(".0").all()]
    return table.with_columns(pl.col(floats).str.strip_suffix(".0"))


def _without_steps(table: pl.DataFrame, dialect: Dialect, rejected_rows: RejectedRows) -> pl.DataFrame:
    """Drops the rows of job steps, and trims text."""
    if ids := [name for name in ("job_id", "job_id_raw") if name in table.columns]:
        dotted = [name for name in ids if table[name].str.contains(".", literal=True).any()]
        # Outside Slurm, `7.0` may be a job's id. Steps named batch or extern show that the source is Slurm.
        of_slurm = dialect.from_slurm or any(table[name].str.contains(r"\.(batch|extern)").any() for name in dotted)
        marks = (table[name].str.contains(rf"^\s*{STEP_ID}\s*$").fill_null(False) for name in dotted)
        is_step = reduce(or_, marks) if dotted and of_slurm else pl.Series([False])
        if is_step.any() and is_step.all():
            problem = "every row is a job step, such as 4.batch, and none is a job."
            raise rejected_rows.error(f"{problem} Save jobs with: {SAVE_COMMAND}")
        if is_step.any():
            text = "{} described job steps, which are parts of jobs and not jobs."
            rejected_rows.tally("note", text, len(is_step.arg_true()), "row")
            table = table.filter(~is_step)
    elif dialect.from_slurm and "user" in table.columns and table["user"].has_nulls():
        rows = counted(table["user"].null_count(), "row")
        rejected_rows.note(f"{rows} had no user, which is how sacct prints job steps.")
        table = table.drop_nulls("user")
    elif dialect.from_slurm and "user" not in table.columns:
        advice = "Save the log with sacct -X."
        rejected_rows.warn(f"With neither JobID nor User, job steps cannot be told from jobs. {advice}")
    names = [name for name in _TEXT_FIELDS if name in table.columns]
    if names and not dialect.from_fallow:
        # Trimming copies a column, so it is done only to those that need it. Blanks sort before "!".
        cell = pl.col(names)
        untidy = (cell < "!") | cell.str.ends_with(" ") | cell.str.ends_with("\xa0")
        needs_trimming = table.lazy().select(untidy.any()).collect().row(0, named=True)
        names = [name for name in names if needs_trimming[name]]
    trimmed = pl.col(names).str.strip_chars()
    if dialect.from_fallow:
        trimmed = trimmed.str.replace(r"^'([=+\-@])", "$1")
    return table.lazy().with_columns(pl.when(trimmed != "").then(trimmed).name.keep()).collect()


def _descriptions(cells: Cells, dialect: Dialect) -> pl.DataFrame:
    return pl.DataFrame({name: cells.text(name) for name in _TEXT_FIELDS}).with_columns(
        state=cells.convert("state", lambda text: _state(text, dialect), pl.String(), "a state"),
        priority=cells.counts_where_readable("priority"),
        cpu_time_s=cells.seconds("cpu_time_s"),
    )


def _state(text: str, dialect: Dialect) -> str:
    return dialect.states.get(text.removesuffix(".0")) or parse_state(text)


def _with_slurm_ids(jobs: pl.DataFrame, cells: Cells) -> pl.DataFrame:
    job_id = pl.col("job_id")
    if "job_id_raw" not in cells:
        # A plain job's id is its raw id.
        jobs = jobs.with_columns(job_id_raw=job_id.str.extract(r"^([0-9]+)$"))
    tasks: dict[str, int | None] = {}
    for array in jobs["job_id"].filter(jobs["job_id"].str.contains("[", literal=True)).unique():
        try:
            tasks[array] = count_array_tasks(array)
        except ValueError as error:
            cells.fault(jobs["job_id"] == array, "job_id", str(error))
    counts = job_id.replace_strict(tasks, default=None, return_dtype=pl.Int64)
    return jobs.with_columns(pending_tasks=counts) if tasks else jobs


def _with_submission(jobs: pl.DataFrame, cells: Cells) -> pl.DataFrame:
    def fields(line: str) -> dict[str, object] | None:
        found = read_submit_line(line)
        return found._asdict() if found else None

    asked = cells.convert("submit_line", fields, _SUBMISSION, "a command").struct
    return jobs.with_columns(
        requested_partitions=asked["partitions"],
        array_throttle=asked["throttle"],
        dependency=asked["dependency"],
        requeues=asked["requeues"],
        whole_nodes=pl.coalesce("whole_nodes", pl.when(asked["exclusive"]).then(True)),
    )


def _with_own_columns(jobs: pl.DataFrame, cells: Cells) -> pl.DataFrame:
    """Takes the columns of a `fallow jobs` export as they are, without deriving them again."""
    return jobs.with_columns(
        **{name: cells.text(name) for name in ("required_gpu_type", "requested_partitions", "dependency")},
        **{
            name: cells.convert(name, lambda text: text.lower() == "true", pl.Boolean(), "true or false")
            for name in ("whole_nodes", "requeues")
        },
        array_throttle=cells.counts("array_throttle"),
        **{name: cells.counts(name) for name in ("gpus", "mig_slices", "shards", "pending_tasks", "sibling")},
        **{name: cells.convert(name, parse_number, pl.Float64(), "a number") for name in ACCOUNTED_USE},
    )


def _noting_absent_gpus(jobs: pl.DataFrame, cells: Cells) -> pl.DataFrame:
    """Adds a notice if no job shows a GPU, as when Slurm does not account for them. The counts may become null."""
    shows_none = jobs.select((pl.sum_horizontal("gpus", "mig_slices", "shards") == 0).all()).item()
    if not (shows_none and (has(jobs, "alloc_tres") or has(jobs, "req_tres"))):
        return jobs
    advice = "Slurm records GPUs only if slurm.conf has AccountingStorageTRES=gres/gpu."
    asked = cells.text("submit_line").str.contains(r"--gpus|--gres[= ]\S*gpu|\s-G\s?[0-9]").any()
    if not (asked or jobs["partition"].str.contains("(?i)gpu").any()):
        cells.rejected_rows.note(f"No job shows a GPU. {advice}")
        return jobs
    text = "No job shows a GPU, though some seem to have asked for one, so GPU use is unknown."
    cells.rejected_rows.warn(f"{text} {advice}")
    return jobs.with_columns(pl.lit(None, pl.Int64).alias(name) for name in ("gpus", "mig_slices", "shards"))
