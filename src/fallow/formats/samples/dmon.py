"""Logs of `nvidia-smi dmon` and `dcgmi dmon`."""

import re

import polars as pl

from fallow.formats.base import SNIFFED_BYTES, File, Format
from fallow.formats.jobs.rejected_rows import RejectedRows
from fallow.formats.samples.gpu_log import as_history
from fallow.formats.text.files import decode
from fallow.formats.text.times import read_instants
from fallow.formats.text.values import Cells, parse_number
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.model.samples.devices import MIB
from fallow.model.units import DAY_MS

DATED_COMMANDS = "nvidia-smi dmon -s pumt -o DT, or dcgmi dmon -e 203,252,1002 | ts %.s"
_ADVICE = f"Log on each node with: {DATED_COMMANDS}"
# For each tool, each figure's columns, best first, with the factor to the figure's unit.
# nvidia-smi's `sm` is busy time, and its `mem` is time with any access, not bandwidth. Its MB are MiB.
_NVIDIA_SMI: dict[str, dict[str, float]] = {
    "busy_pct": {"sm": 1, "gract": 1},
    "sm_active_pct": {"smutil": 1},
    "sm_occupancy_pct": {"smocc": 1},
    "tensor_pct": {"mmaact": 1},
    "memory_bandwidth_pct": {"dram": 1},
    "pcie_tx_mib_s": {"txpci": 1, "pcitx": 1},
    "pcie_rx_mib_s": {"rxpci": 1, "pcirx": 1},
    "nvlink_tx_mib_s": {"nvltx": 1},
    "nvlink_rx_mib_s": {"nvlrx": 1},
    "memory_used_mib": {"fb": 1},
    "power_w": {"pwr": 1},
}
_DCGMI: dict[str, dict[str, float]] = {
    "busy_pct": {"gputl": 1, "gract": 100},
    "sm_active_pct": {"smact": 100},
    "sm_occupancy_pct": {"smocc": 100},
    "tensor_pct": {"tenso": 100},
    "memory_bandwidth_pct": {"drama": 100},
    "pcie_tx_mib_s": {"pcitx": 1 / MIB},
    "pcie_rx_mib_s": {"pcirx": 1 / MIB},
    "nvlink_tx_mib_s": {"nvltx": 1 / MIB},
    "nvlink_rx_mib_s": {"nvlrx": 1 / MIB},
    "memory_used_mib": {"fbusd": 1},
    "memory_total_mib": {"fbttl": 1},
    "power_w": {"powinst": 1, "power": 1},
}
_TELLING = {"sm", "pwr", "fb", "rxpci", "smutil", "entity", "gputl", "smact"}
_GAP = r'[\s,;"]+'
# Anything before the # is a time that another program put at the start of every line.
_HEADER = re.compile(rf"(?im)^([^#|\n]*)#\s*((?:date{_GAP})?(?:time{_GAP})?(?:gpu|entity){_GAP}(?!pid)\w.*)$")
# Logs without a date are placed here.
_UNDATED_MS = 10_000 * DAY_MS


def _is_dmon(file: File) -> bool:
    if file.options.columns and _TELLING & {name.lower() for name in file.options.columns}:
        return True
    header = _HEADER.search(decode(file.lines[:SNIFFED_BYTES]))
    return bool(header and ({*_names(header[2])} & {*_TELLING, "gtemp", "mclk", "gract"}))


def _names(header: str) -> list[str]:
    return re.split(_GAP, header.lower().strip('\t ,;"'))


def _read_dmon(file: File) -> History:
    text, rejected_rows = decode(file.lines[:]), RejectedRows(file.name)
    header = _HEADER.search(text[:SNIFFED_BYTES])
    names = _names(header[2]) if header else [name.lower() for name in file.options.columns]
    stamp = len(header[1].replace('"', "").split()) if header else 0
    is_dcgmi = "entity" in names
    figures = _DCGMI if is_dcgmi else _NVIDIA_SMI
    chosen = {figure: found[0] for figure, known in figures.items() if (found := [n for n in known if n in names])}
    if not (chosen and {"gpu", "entity"} & {*names}):
        raise rejected_rows.error(f"it needs the GPU's number, and its use, memory or power. {_ADVICE}")
    lines = (
        pl.DataFrame({"text": text.split("\n")}).with_row_index("line", 1).with_columns(pl.col("line").cast(pl.Int64))
    )
    rows = _rows(lines, names, stamp, rejected_rows, is_named=header is not None)

    def cell(name: str) -> pl.Expr:
        return pl.col("cells").list.get(stamp + names.index(name))

    described = {"index": "entity" if is_dcgmi else "gpu", "uuid": "uuid#", "model": "dvnam"}
    times = [cell(name) for name in ("date", "time") if name in names]
    time = (
        pl.col("cells").list.head(stamp).list.join(" ")
        if stamp
        else pl.concat_str(times or [pl.lit("")], separator=" ")
    )
    table = rows.select(
        "line",
        time=time.str.replace(r"^([0-9]{4})([0-9]{2})([0-9]{2}) ", "$1-$2-$3 ").str.strip_chars("[]"),
        **{field: cell(name) for field, name in (chosen | described).items() if name in names},
    )
    cells = Cells(table, rejected_rows)
    index = cells.counts("index")
    cells.fault(index.is_null(), "index", "is not a GPU's number")
    is_dated = bool(stamp) or "date" in names
    rows = table.select(
        *(name for name in ("uuid", "model") if name in cells),
        index=index,
        time=_times(cells, index, file.options, is_dated=is_dated, has_clock="time" in names),
        **{
            figure: cells.convert(figure, parse_number, pl.Float64(), "a number") * figures[figure][name]
            for figure, name in chosen.items()
        },
    )
    return as_history(rows, cells, "dcgmi" if is_dcgmi else "nvidia-smi", is_dated=is_dated, advice=_ADVICE)


def _rows(
    lines: pl.DataFrame, names: list[str], stamp: int, rejected_rows: RejectedRows, *, is_named: bool
) -> pl.DataFrame:
    """The lines that have readings, split into `cells`. Both tools print their header again and again."""
    text = pl.col("text")
    headers = lines.filter(text.str.contains("#", literal=True)).unique("text", keep="first").sort("line")
    for line, again in headers.iter_rows():
        if (found := _HEADER.match(again)) and _names(found[2]) != names:
            raise rejected_rows.error("here the header changes. Give each part as a file of its own.", line)
    is_reading = text.str.contains("[0-9]") & ~text.str.contains("#", literal=True)
    if "entity" in names:
        for line in lines.filter(text.str.contains(r"\bGPU-C?I +[0-9]"))["line"]:
            rejected_rows.mention(line, "of MIG instances were left out, because the log does not give their sizes")
        is_reading &= text.str.contains(r"\bGPU +[0-9]+\b")
        # A model's name has single spaces, and more stand between the columns.
        text = text.str.replace(r"\bGPU +([0-9])", "$1")
    word = r'[^\s,;"]+'
    cells = text.str.extract_all(rf"(?:NVIDIA|Tesla|Quadro|GeForce)(?: {word})*|{word}" if "dvnam" in names else word)
    rows = lines.filter(is_reading).select("line", cells=cells)
    count = pl.col("cells").list.len() - stamp
    fits = count == len(names) if is_named else count >= len(names)
    # Prompts and messages have few numbers.
    is_row = pl.col("cells").list.eval(pl.element().str.contains("^[0-9-]")).list.mean() >= 0.5
    for line in rows.filter(~fits & ~is_row)["line"]:
        rejected_rows.mention(line, "held no reading")
    misfits = rows.filter(~fits & is_row).select("line", count).rows()
    rejected_rows.reject(((line, f"has {count} columns, not {len(names)}") for line, count in misfits), len(misfits))
    return rows.filter(fits)


def _times(cells: Cells, index: pl.Series, options: ReadOptions, *, is_dated: bool, has_clock: bool) -> pl.Series:
    if is_dated:
        return read_instants(cells, "time", options)
    if has_clock:
        clock = cells.seconds("time") * 1000
        midnights = (clock.fill_null(strategy="forward").diff() < -DAY_MS // 2).fill_null(False).cum_sum()
        return _UNDATED_MS + clock + midnights.cast(pl.Int64) * DAY_MS
    if options.sampled_every_s is None:
        cells.rejected_rows.warn(
            "The log has no times, so its rounds are assumed to be 1 s apart, as is dmon's default. If it ran with -d, "
            "give --sampled-every, or durations and periods will be wrong."
        )
    rounds = index.to_frame("index").select(pl.int_range(pl.len()).over("index")).to_series()
    return _UNDATED_MS + rounds * round(1000 * (options.sampled_every_s or 1))


FORMAT = Format(210, _is_dmon, _read_dmon)
