"""Resolving call sites to files and lines, if binutils and the program's symbols are available."""

import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl

from fallow.mpi.records import RankRecord
from fallow.system.text import printable

_SCHEMA = {"module": pl.String, "offset": pl.Int64, "function": pl.String, "file": pl.String, "line": pl.Int64}
_LINE = re.compile(r"(.+):([1-9]\d*)(?: \(discriminator \d+\))?")
_FUNCTION = re.compile(r"(?m)^([0-9a-f]+) ([0-9a-f]+) [TtWw] (.+)$")


def name_places(sites: pl.DataFrame) -> pl.DataFrame:
    """The function, file and line for each module and offset of the sites."""
    in_python = (pl.col("offset") < 0) & (pl.col("module") != "")
    places = sites.filter(in_python).select("module", "offset").unique().rows()
    rows: list[tuple[object, ...]] = [(file, offset, None, file, -offset) for file, offset in places]
    for module, offsets in sites.filter(~in_python).group_by("module").agg(pl.col("offset").unique()).iter_rows():
        answers, sized = _lines(module, offsets), None
        for offset, function, place in zip(offsets, answers[::2], answers[1::2], strict=True):
            known = None if place.startswith("?") else _LINE.fullmatch(place)
            if not known:
                # Here addr2line names the nearest symbol, which in a stripped file may be another function.
                sized = sized or _sized_symbols(module)
                function = next((name for start, size, name in sized if start < offset <= start + size), "??")
            line = (known[1], int(known[2])) if known else (None, None)
            rows.append((module, offset, None if function == "??" else function, *line))
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def with_callers(sites: pl.DataFrame, records: Sequence[RankRecord]) -> pl.DataFrame:
    """Where a site's own function has no name, `function` is the first caller with one, and `is_caller` is true."""
    nameless = sites.filter(pl.col("function").is_null(), pl.col("line").is_null()).unique(
        ["module", "offset"], keep="first", maintain_order=True
    )
    by_rank, rows = {record["rank"]: record for record in records}, []
    for rank, site, module, offset in nameless["rank", "site", "module", "offset"].rows():
        modules, callers = by_rank[rank].modules, by_rank[rank].sites["callers"][site].tolist()
        rows += [
            (module, offset, printable(modules[nth]), at) for nth, at in callers if at > 0 and 0 <= nth < len(modules)
        ]
    schema = {"own_module": pl.String, "own_offset": pl.Int64, "module": pl.String, "offset": pl.Int64}
    found = pl.DataFrame(rows, schema, orient="row")
    found = found.join(name_places(found), on=["module", "offset"], maintain_order="left")
    # Every call comes from the C library's start-up code.
    found = found.filter(~pl.col("function").str.contains(r"^(?:__libc_start|_start$)"))
    found = found.group_by(module="own_module", offset="own_offset").agg(caller=pl.first("function"))
    sites = sites.join(found, on=["module", "offset"], how="left", maintain_order="left")
    return sites.with_columns(
        function=pl.coalesce("function", "caller"), is_caller=pl.col("caller").is_not_null()
    ).drop("caller")


def short_name(function: str) -> str:
    """A C++ function without its result, its templates' arguments and its parameters."""
    name, count = re.sub(r"operator\W+?(?=[(<]|$)", "operator", function.replace("(anonymous namespace)::", "")), 1
    while count:
        name, count = re.subn(r"<[^<>()]*>|\([^<>()]*\)|\[[^][]*\]", "", name)
    return next(reversed([word for word in name.split() if word not in ("const", "&", "&&")]), function)


def _lines(module: str, offsets: list[int]) -> list[str]:
    """addr2line's two lines for each offset: function and place. A site's address is the one after its call."""
    question = "".join(f"{offset - 1:#x}\n" for offset in offsets)
    lines = _ask(["addr2line", "--functions", "--demangle", "--exe"], module, question).splitlines()
    return lines if len(lines) == 2 * len(offsets) else ["??"] * 2 * len(offsets)


def _sized_symbols(module: str) -> list[tuple[int, int, str]]:
    command = ["nm", "--defined-only", "--print-size", "--demangle"]
    listing = _ask(command, module) or _ask([*command, "--dynamic"], module)
    return [(int(start, 16), int(size, 16), name) for start, size, name in _FUNCTION.findall(listing)]


def _ask(command: list[str], module: str, question: str = "") -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        if Path(module).is_absolute() and Path(module).is_file():
            done = subprocess.run([*command, module], input=question.encode(), capture_output=True, timeout=60)
            return done.stdout.decode(errors="backslashreplace")
    return ""
