"""sacct's default output: columns of fixed width in bytes, with longer values cut and marked `+`."""

import polars as pl

from fallow.formats.jobs.fields import Dialect
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.files import Content, decode
from fallow.formats.text.header import SURROUNDINGS, Shape
from fallow.model.notices import MAX_EXAMPLES
from fallow.model.units import counted
from fallow.slurm.sacct import SAVE_COMMAND

# A truncated name still tells most things apart. A truncated number or list would be a wrong value.
_USABLE_WHEN_CUT = ("user", "account", "partition", "qos", "name", "state", "cluster", "reservation", "constraints")


def split_fixed(data: Content, start: int, shape: Shape, dialect: Dialect, rejected_rows: RejectedRows) -> pl.DataFrame:
    """Splits the rows from byte `start` on into a text column for each of the dialect's fields, plus `line`."""
    numbers, rows = _rows(data[start:].split(b"\n"), shape, rejected_rows)
    columns = {"line": pl.Series(numbers, dtype=pl.Int64)}
    cut = {}
    for name, at in dialect.positions.items():
        begin, end = shape.spans[at]
        cells = [row[begin:end].strip() for row in rows]
        columns[name] = pl.Series([decode(cell) or None for cell in cells], dtype=pl.String)
        cut[name] = pl.Series([len(cell) == end - begin and cell.endswith(b"+") for cell in cells], dtype=pl.Boolean)
    table = pl.DataFrame(columns)
    if "job_id" in cut:
        # An id that is truncated after its dot can still be recognised as a step's.
        is_step = table["job_id"].str.contains(".", literal=True).fill_null(False)
        lost_dot = cut["job_id"] & ~is_step & table.select(_looks_like_step(table.columns)).to_series()
        table = table.with_columns(job_id=pl.when(lost_dot).then(pl.lit("0.step")).otherwise("job_id"))
        is_step |= lost_dot
        cut = {name: was_cut & ~is_step for name, was_cut in cut.items()}
    if lost := [name for name, was_cut in cut.items() if was_cut.any() and name not in _USABLE_WHEN_CUT]:
        advice = f"Save the log with: `{SAVE_COMMAND}`"
        rejected_rows.warn(f"sacct cut values of {', '.join(lost)} to fit, so those are unknown. {advice}")
    if shortened := ", ".join(name for name in ("user", "account", "partition") if name in cut and cut[name].any()):
        rejected_rows.note(f"sacct cut values of {shortened} to fit, so names that start alike count as one.")
    table = table.with_columns(pl.when(~cut[name]).then(name).alias(name) for name in lost)
    return _without_cut_ids(table, cut["job_id"], rejected_rows) if "job_id" in lost else table


def _looks_like_step(columns: list[str]) -> pl.Expr:
    """A step lacks what only jobs have, and Slurm names some steps itself."""
    signs = [pl.col(name).is_null() for name in ("partition", "user") if name in columns]
    if not signs and "name" in columns:
        signs = [pl.col("name").is_in(["batch", "extern", "interactive", "interacti+"]).fill_null(False)]
    return pl.any_horizontal(False, *signs)


def _without_cut_ids(table: pl.DataFrame, cut: pl.Series, rejected_rows: RejectedRows) -> pl.DataFrame:
    if "job_id_raw" in table.columns:
        return table.with_columns(job_id=pl.coalesce("job_id", "job_id_raw"))
    lines = table["line"].filter(cut)
    reasons = [(line, "its id is cut short") for line in lines.head(MAX_EXAMPLES)]
    rejected_rows.reject(reasons, len(lines))
    return table.filter(~cut)


def _rows(lines: list[bytes], shape: Shape, rejected_rows: RejectedRows) -> tuple[list[int], list[bytes]]:
    width = shape.spans[-1][1]
    gaps = [end for _, end in shape.spans[:-1]]

    def aligned(row: bytes) -> bool:
        return not row[width:].strip() and all(row[gap : gap + 1] in b" " for gap in gaps)

    numbers: list[int] = []
    rows: list[bytes] = []
    at = 0
    while at < len(lines):
        number, row = shape.first_line + at, lines[at]
        at += 1
        if not row.strip():
            continue
        if SURROUNDINGS.match(decode(row[:200])):
            rejected_rows.mention(number, "around the table held no job")
            continue
        # A line break in a name takes one byte of its column, so the pieces add up to a row.
        joined, after = row, at
        while after < len(lines) and lines[after].strip() and len(joined) + 1 + len(lines[after].rstrip()) <= width:
            joined += b"\n" + lines[after]
            after += 1
            if len(joined) >= width and aligned(joined):
                row, at = joined, after
                break
        if aligned(row) and len(row.rstrip()) > shape.spans[1][0]:
            numbers.append(number)
            rows.append(row)
        else:
            rejected_rows.reject([(number, f"does not line up with the table's {counted(len(shape.spans), 'column')}")])
    return numbers, rows
