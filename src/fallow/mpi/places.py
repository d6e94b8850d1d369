"""Call sites as files and lines, by binutils' addr2line where that and the program's symbols are at hand."""

import re
import subprocess
from pathlib import Path

import polars as pl

_SCHEMA = {"module": pl.String, "offset": pl.Int64, "function": pl.String, "file": pl.String, "line": pl.Int64}
_LINE = re.compile(r"(.+):([1-9]\d*)(?: \(discriminator \d+\))?")


def name_places(sites: pl.DataFrame) -> pl.DataFrame:
    """A row for each module and offset of the sites."""
    rows = []
    for module, offsets in sites.group_by("module").agg(pl.col("offset").unique()).iter_rows():
        answers = _ask(module, offsets)
        for offset, function, place in zip(offsets, answers[::2], answers[1::2], strict=True):
            known = None if place.startswith("?") else _LINE.fullmatch(place)
            # Without a symbol table it names the nearest exported function, which may be another.
            function_known = function != "??" and (known or not place.startswith("??:0"))
            rows.append(
                (module, offset, function if function_known else None, known and known[1], known and int(known[2]))
            )
    return pl.DataFrame(rows, _SCHEMA, orient="row")


def _ask(module: str, offsets: list[int]) -> list[str]:
    """Two lines for each. A site's address is the one after its call."""
    question = "".join(f"{offset - 1:#x}\n" for offset in offsets)
    try:
        command = ["addr2line", "--functions", "--demangle", "--exe", module]
        said = b""
        if Path(module).is_file():
            said = subprocess.run(command, input=question.encode(), capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = b""
    lines = said.decode(errors="backslashreplace").splitlines()
    return lines if len(lines) == 2 * len(offsets) else ["??"] * 2 * len(offsets)
