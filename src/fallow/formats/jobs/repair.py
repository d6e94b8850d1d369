"""Repairing sacct rows whose free text holds the delimiter or a line break, neither of which sacct escapes."""

import re

import polars as pl

from fallow.formats.jobs.fields import Dialect, plain
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.text.header import SURROUNDINGS, Shape
from fallow.slurm.ids import JOB_ID

MAX_LINES_IN_A_ROW = 1000
_FREE_TEXT = frozenset(
    "jobname name comment admincomment systemcomment constraints container extra submitline workdir stdin stdout "
    "stderr".split()
)
_TIME = r"[0-9][0-9T:./ +Z-]{7,}|Unknown|None|"
_DURATION = r"[0-9][0-9:.-]*|UNLIMITED|Partition_Limit|INVALID|"
_COUNT = r"[0-9][0-9.]*[KM]?|"
# A TRES list starts with billing or cpu, which is how two adjacent lists are told apart.
_TRES = r"(?:(?:billing=[0-9]+,)?cpu=[0-9:.K-]+(?:,(?:[ad-z]|bb/)[./0-9:A-Za-z_-]*=[0-9A-Za-z:._-]+)*)?"
# Columns whose values follow a pattern. They anchor the row, so extra delimiters go to the right free-text field.
_PATTERNS = {
    name: pattern
    for names, pattern in {
        "jobid jobidraw": JOB_ID + r"(?:\.[0-9A-Za-z_+]+)?",
        "submit eligible start end": _TIME,
        "elapsed elapsedraw suspended timelimit timelimitraw totalcpu usercpu systemcpu cputime cputimeraw": _DURATION,
        "alloccpus allocnodes ncpus nnodes ntasks reqcpus reqnodes priority uid gid associd dbindex qosraw": _COUNT,
        "exitcode derivedexitcode": r"[0-9]+:[0-9]+|",
        "state": r"[A-Za-z_+*~$-]+(?: by [0-9]+)?",
        "user group": r"[0-9A-Za-z_.@()\\$-]*",
    }.items()
    for name in names.split()
}
# Columns that are lists. They contain the delimiter only if it is a comma.
_LIST_PATTERNS = {
    "nodelist": r"None assigned|(?:[0-9A-Za-z_.-]|\[[0-9,-]+\])*(?:,[A-Za-z](?:[0-9A-Za-z_.-]|\[[0-9,-]+\])*)*?",
    "flags": r"(?:(?:Sched|Start|None)[A-Za-z]*(?:,(?:Sched|Start)[A-Za-z]*)*)?",
    "alloctres": _TRES,
    "reqtres": _TRES,
}


class Repairer:
    """Collects, in order, the lines with too few or too many delimiters, and adds their rows to the table."""

    def __init__(self, shape: Shape, dialect: Dialect, rejected_rows: RejectedRows) -> None:
        self.delimiter = shape.delimiter or ","
        self.names = [plain(name) for name in shape.names]
        # A job's reason is one of Slurm's words, but a node's is what an operator typed.
        self.free_text = _FREE_TEXT | {"reason"} if "nodename" in self.names else _FREE_TEXT
        self.dialect = dialect
        self.rejected_rows = rejected_rows
        self.mends = dialect.from_slurm and not dialect.from_fallow
        self.lines: list[tuple[int, str]] = []
        self.blank_lines: set[int] = set()

    def add(self, line: int, text: str) -> None:
        if text.strip():
            self.lines.append((line, text))
        else:
            self.blank_lines.add(line)

    def complete(self, table: pl.DataFrame) -> pl.DataFrame:
        if not self.lines:
            return table
        whole, tails = self._assemble()
        if whole:
            table = pl.concat([table, self._split(whole).select(table.columns)])
        return self._append_tails(table, tails) if tails else table

    def _assemble(self) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
        """Rows with enough delimiters, joined from several lines if need be; and lines that continue a last field."""
        needed = len(self.names) - 1
        whole, tails = [], []
        at = 0
        while at < len(self.lines):
            line, text = self.lines[at]
            count = text.count(self.delimiter)
            following = self._rest_of_row(at, count) if self.mends and 0 < count < needed else []
            at += 1 + len(following)
            if count > needed or following:
                whole.append((line, "\n".join([text, *following])))
            elif count == 0 and SURROUNDINGS.match(text):
                self.rejected_rows.mention(line, "around the table held no job")
            elif self.mends and self.names[-1] in self.free_text and count * 2 < needed and not self._starts_row(text):
                tails.append((line, text))
            else:
                self._reject(line, text)
        return whole, tails

    def _rest_of_row(self, at: int, count: int) -> list[str]:
        """The lines that complete a row which breaks off inside free text; none if there are no such lines."""
        if not self.free_text.intersection(self.names[: count + 1]):
            return []
        rest = []
        previous = self.lines[at][0]
        for line, text in self.lines[at + 1 : at + MAX_LINES_IN_A_ROW]:
            if not self.blank_lines.issuperset(range(previous + 1, line)):
                break
            rest.append(text)
            previous = line
            count += text.count(self.delimiter)
            if count >= len(self.names) - 1:
                return rest
        return []

    def _starts_row(self, text: str) -> bool:
        first, found, _ = text.partition(self.delimiter)
        return bool(found) and re.fullmatch(_PATTERNS.get(self.names[0], ".*"), first) is not None

    def _split(self, rows: list[tuple[int, str]]) -> pl.DataFrame:
        frame = pl.DataFrame(rows, {"line": pl.Int64, "text": pl.String}, orient="row")
        # The regular-expression engine of Polars takes linear time, however many delimiters the free text holds.
        groups = frame.lazy().with_columns(cells=pl.col("text").str.extract_groups(self._pattern())).collect()
        matched = groups["cells"].struct.field("row").is_not_null()
        for line, text in frame.filter(~matched).iter_rows():
            self._reject(line, text)
        cells = {name: pl.col("cells").struct.field(f"c{at}") for name, at in self.dialect.positions.items()}
        return groups.filter(matched).select("line", **{name: cell.replace("", None) for name, cell in cells.items()})

    def _pattern(self) -> str:
        delimiter = pl.escape_regex(self.delimiter)
        ordinary = rf"[^\n{pl.escape_regex(self.delimiter[0])}]*"
        wanted = set(self.dialect.positions.values())
        cells = []
        for at, name in enumerate(self.names):
            if not self.mends:
                cell = ordinary
            elif name in self.free_text:
                # Between adjacent free-text fields, the name takes extra delimiters unless a likelier field follows.
                greedy = name == "jobname" and not {"submitline", "constraints"}.intersection(self.names[at:])
                cell = "(?s:.*)" if greedy else "(?s:.*?)"
            else:
                cell = _PATTERNS.get(name) or (self.delimiter == "," and _LIST_PATTERNS.get(name)) or ordinary
            cells.append(f"(?P<c{at}>{cell})" if at in wanted else f"(?:{cell})")
        return f"^(?P<row>){delimiter.join(cells)}(?:{delimiter})*?$"

    def _append_tails(self, table: pl.DataFrame, tails: list[tuple[int, str]]) -> pl.DataFrame:
        order = table["line"].arg_sort()
        places = table["line"].gather(order).search_sorted(pl.Series([line for line, _ in tails], dtype=pl.Int64))
        added: dict[int, str] = {}
        for place, (line, text) in zip(places, tails, strict=True):
            if place == 0:
                self._reject(line, text)
            else:
                added[order[place - 1]] = f"{added.get(order[place - 1], '')}\n{text}"
                self.rejected_rows.mention(line, "continued the free text of the row above")
        name = next((name for name, at in self.dialect.positions.items() if at == len(self.names) - 1), None)
        if name is None or not added:
            return table
        longer = table[name].gather(list(added)).fill_null("") + pl.Series(list(added.values()))
        return table.with_columns(table[name].clone().scatter(list(added), longer))

    def _reject(self, line: int, text: str) -> None:
        fields = text.count(self.delimiter) + 1
        problem = f"has {fields} fields, not {len(self.names)}" if fields != len(self.names) else "is broken over lines"
        self.rejected_rows.reject([(line, problem)])
