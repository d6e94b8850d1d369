"""Packing a sweep, and measuring pairs. Polars is not loaded, so that it takes none of the job's memory."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fallow.config import load_settings
from fallow.formats.commands import read_commands
from fallow.formats.text.files import STANDARD_INPUT
from fallow.model.errors import InputError
from fallow.model.notices import Notice
from fallow.pack.calibration import measure_pairs
from fallow.pack.claims import gather
from fallow.pack.journal import Journal
from fallow.pack.nodes import nodes_to_use, work_on_nodes
from fallow.pack.options import PackOptions
from fallow.pack.results import Packed, Share, summed_up
from fallow.pack.sweep import is_over, work_on
from fallow.sharing.interference import mean_error, site_interference, site_pairs
from fallow.sharing.pairs import Method, Pair, pairs_csv, read_pairs
from fallow.system.access import PUBLIC
from fallow.system.files import check_writable, write_text
from fallow.system.shell import variables_of
from fallow.system.text import printable_csv


@dataclass(frozen=True)
class Calibration:
    """The measured `pairs`, and the error in speed over them of the shipped model and of one fitted to `path`."""

    path: str
    pairs: tuple[Pair, ...]
    shipped_error: float | None
    fitted_error: float | None
    signal: str | None
    notices: tuple[Notice, ...]


def pack_commands(
    file: Path | str, options: PackOptions | None = None, *, environment: Mapping[bytes, bytes] | None = None
) -> Packed:
    """Run the file's commands on this job's or machine's GPUs, or go on where an earlier call stopped.

    In the main thread, a signal such as Ctrl-C ends the commands and is named in the result.
    """
    options = options or PackOptions()
    if str(file) == STANDARD_INPUT and not options.out:
        raise InputError("commands from standard input need a folder for their logs. Name one with --logs.")
    commands = read_commands(file)
    folder, environment = Path(options.out or f"{file}.pack"), environment or os.environb
    began, pairs = time.monotonic(), site_pairs(load_settings())
    before = Journal(folder)
    earlier = sum(is_over(before.last(command.key), options) for command in commands)
    count, notices = nodes_to_use(commands, variables_of(environment), options)
    if count > 1 and earlier < len(commands):
        shares = work_on_nodes(count, commands, before, options, environment, pairs)
    else:
        shares = [work_on(commands, folder, options, environment, pairs)]
    gather(journal := Journal(folder))
    return summed_up(commands, journal, [Share(notices=tuple(notices)), *shares], earlier, time.monotonic() - began)


def calibrate_sharing(
    file: Path | str, *, out: Path | str, mps: bool = False, environment: Mapping[bytes, bytes] | None = None
) -> Calibration:
    """Run the file's commands alone and in pairs, and add each pair to the CSV file `out` once it is measured."""
    out, new = Path(out), list[Pair]()
    method: Method = "mps" if mps else "time-slicing"
    commands = read_commands(file)
    check_writable(out, [file])
    old = read_pairs(out) if out.is_file() and out.stat().st_size else ()

    def kept() -> list[Pair]:
        return list({(p.method, p.gpu_model, frozenset((p.a, p.b))): p for p in (*old, *new)}.values())

    def keep(pair: Pair) -> None:
        new.append(pair)
        # The file names no user, and a site's settings may have every user's sweep read it.
        write_text(out, printable_csv(pairs_csv(kept())), PUBLIC)

    notices, stopped_by = measure_pairs(commands, method, environment or os.environb, keep)
    shipped, fitted = (mean_error(site_interference(method, own), new) if new else None for own in ((), kept()))
    return Calibration(str(out), tuple(new), shipped, fitted, stopped_by, tuple(notices))
