"""Finding where a text table starts and how its columns are divided."""

import re
from collections import Counter
from dataclasses import dataclass

from fallow.formats.jobs.fields import KNOWN_NAMES, plain
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.files import Content, decode
from fallow.model.options import ReadOptions
from fallow.slurm import sacct

HEAD_BYTES = 1 << 18
HEAD_LINES = 100
_USUAL_DELIMITERS = ("|", ",", ";", "\t")
_RULE = re.compile(r"-{2,}( +-{2,})+\s*")
_ANY_NAME = re.compile("|".join(sorted(sacct.WIDTHS, key=len, reverse=True)), re.IGNORECASE)
# Shell prompts and commands, comments, code fences and rules: what a terminal or a person puts around a table.
SURROUNDINGS = re.compile(
    r"\s*(?:(?:\(\S+\) )?(?:\[[^\]|]*\]|\S+@\S+|(?:ba|z)?sh[-\d.]*|~\S*)? ?[$#%>](?:\s|$)"
    r"|#|```|sacct\b|sep=.$|[-=+|_ ]+$)"
)


@dataclass(frozen=True)
class Shape:
    """A table's layout. Data starts at the 1-based `first_line`. Columns are split by `delimiter` or byte `spans`."""

    names: tuple[str, ...]
    first_line: int
    header_line: str | None
    delimiter: str | None = None
    spans: tuple[tuple[int, int], ...] = ()

    def body_offset(self, data: Content) -> int:
        start = 0
        for _ in range(self.first_line - 1):
            start = data.find(b"\n", start) + 1 or len(data)
        return start


def find_shape(
    data: Content, options: ReadOptions, rejected_rows: RejectedRows, names: frozenset[str] = KNOWN_NAMES
) -> Shape:
    lines = [decode(line) for line in data[:HEAD_BYTES].split(b"\n")[:HEAD_LINES]]
    known = names | {plain(column) for column in options.mapping.values()}
    shape = _fixed_width(lines, known) or _delimited(lines, known, strict=bool(options.columns))
    if shape is None and options.columns:
        shape = _headless(lines, options.columns, rejected_rows)
    if shape is None:
        first = next((line for line in lines if line.strip() and not SURROUNDINGS.match(line)), "")
        raise rejected_rows.error(
            f"found no header that names a job log's columns; the text starts {first[:80]!r}. If it has no header, "
            "name the columns with --columns JobID,User,...; if it has other names, give --map FIELD=COLUMN."
        )
    above = lines[: shape.first_line - 1]
    for number, line in enumerate(above, 1):
        if line.strip() and line != shape.header_line and not _RULE.fullmatch(line):
            rejected_rows.mention(number, "above the table held no job")
    return shape


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in line.split(delimiter)]


def _fixed_width(lines: list[str], known: frozenset[str]) -> Shape | None:
    for at in range(1, len(lines)):
        if _RULE.fullmatch(lines[at].lstrip()):
            spans = tuple(dashes.span() for dashes in re.finditer("-+", lines[at]))
            header = next((line for line in reversed(lines[:at]) if line.strip()), "")
            names = tuple(_completed(header[begin:end].strip(), known) for begin, end in spans)
            if sum(plain(name) in known for name in names) >= 2:
                return Shape(names, at + 2, header, spans=spans)
    return None


def _completed(name: str, known: frozenset[str]) -> str:
    """Completes a column name that fixed-width output has truncated, such as `TimelimitR`."""
    longer = [full for full in sacct.WIDTHS if name and full.startswith(plain(name))]
    return longer[0] if plain(name) not in known and len(longer) == 1 else name


def _delimited(lines: list[str], known: frozenset[str], *, strict: bool) -> Shape | None:
    """Finds the header: the line with the most known names. A command that lists them has no row below it."""
    best: tuple[tuple[bool, int], int, str] | None = None
    for at, line in enumerate(lines):
        if best and best[0] > (True, 4):
            break
        between_names = Counter(_ANY_NAME.split(line)[1:-1]).most_common(1)
        guessed = [gap for gap, _ in between_names if gap.strip(' "_') == gap and 0 < len(gap) <= 16]
        following = [later for later in lines[at + 1 : at + 6] if later.strip()][:3]
        for delimiter in dict.fromkeys([*guessed, *_USUAL_DELIMITERS]):
            cells = _cells(line, delimiter)
            found = len({plain(cell) for cell in cells} & known)
            numeric = sum(cell[:1].isdigit() for cell in cells)
            if found >= 2 and numeric * 4 <= len(cells) and (not strict or found * 2 > len(cells)):
                continues = all(delimiter in later for later in following[:1])
                score = (continues and "sacct " not in line, found)
                if best is None or score > best[0]:
                    best = score, at, delimiter
    if best is None:
        return None
    _, at, delimiter = best
    return Shape(_fit_trailing(_cells(lines[at], delimiter), lines[at + 1 :], delimiter), at + 2, lines[at], delimiter)


def _fit_trailing(names: list[str], rows: list[str], delimiter: str) -> tuple[str, ...]:
    """Fits the header to the rows, which `sacct -p` and spreadsheets may end with one delimiter more or less."""
    rows = [row for row in rows if delimiter in row]
    if sum(row.count(delimiter) == len(names) and row.endswith(delimiter) for row in rows) * 2 > len(rows):
        return (*names, "")
    if not names[-1] and sum(row.count(delimiter) == len(names) - 2 for row in rows) * 2 > len(rows):
        return tuple(names[:-1])
    return tuple(names)


def _headless(lines: list[str], columns: tuple[str, ...], rejected_rows: RejectedRows) -> Shape:
    names = [column.partition("%")[0] for column in columns]
    first = next((at for at, line in enumerate(lines) if line.strip() and not SURROUNDINGS.match(line)), 0)
    rows = [line for line in lines[first:] if line.strip()]
    marks = {run for row in rows[:5] for run in re.findall(r"[^\w ]+", row)}
    candidates = {mark[:length] for mark in marks for length in range(1, 5)}

    def fitting(delimiter: str) -> tuple[int, int, bool, str]:
        wanted = len(names) - 1
        fit = sum(wanted in (row.count(delimiter), row.removesuffix(delimiter).count(delimiter)) for row in rows)
        return fit, len(delimiter), delimiter in _USUAL_DELIMITERS, delimiter

    fit, _, _, delimiter = max(map(fitting, candidates), default=(0, 0, False, ""))
    spans = _default_spans(columns)
    aligned = sum(all(row.encode()[end : end + 1] in b" " for _, end in spans) for row in rows) if spans else 0
    if aligned * 2 > len(rows) and aligned >= fit and all(len(row) > spans[1][0] for row in rows[:1]):
        return Shape(tuple(names), first + 1, None, spans=spans)
    if fit * 2 > len(rows):
        return Shape(_fit_trailing(names, rows, delimiter), first + 1, None, delimiter)
    row = rows[0] if rows else ""
    found = max(map(row.count, _USUAL_DELIMITERS)) + 1
    raise rejected_rows.error(f"--columns names {len(names)} columns, but this line has {found}.", first + 1)


def _default_spans(columns: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
    """The byte spans of the fields in the output of `sacct -n -o COLUMNS`. `JobName%30` sets a width."""
    spans, begin = [], 0
    for column in columns:
        name, _, given = column.partition("%")
        width = int(given.lstrip("-")) if given.lstrip("-").isdecimal() else sacct.WIDTHS.get(plain(name))
        if not width or len(columns) < 2:
            return ()
        spans.append((begin, begin + width))
        begin += width + 1
    return tuple(spans)
