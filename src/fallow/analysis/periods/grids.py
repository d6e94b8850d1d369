"""From files of samples to each piece's evenly spaced series. A file is read once, however many jobs are in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.analysis.periods.pieces import Piece
from fallow.analysis.periods.series import Series
from fallow.model.samples.recording import NETWORK
from fallow.model.samples.usage import SERIES
from fallow.store.raw import RawSamples

ACTIVITIES, LINKS = ("sm", "busy"), ("nvlink", "pcie")
_SERIES = {name: SERIES[name] for name in (*ACTIVITIES, *LINKS)}
_KEYS = ("source", "gpu_uuid", "job_ids_raw")
_COLUMNS = (*_KEYS, "holders", "interval_ms", *(name for made in _SERIES.values() for name in made.meta.root_names()))
_FINEST_MS = 100


@dataclass(frozen=True)
class Grid:
    """Evenly spaced series: each GPU's `activity` and links, and the node's `network`, read every `network_step`."""

    step_ms: int
    activity: str
    gpus: dict[str, dict[str, Series]]
    network: Series | None = None
    network_step: int = 1


def grids(pieces: Sequence[Piece], raw: RawSamples) -> Iterator[tuple[Piece, Grid]]:
    by_node = defaultdict(list)
    for piece in pieces:
        by_node[piece.node].append(piece)
    for node, found in by_node.items():
        for piece, parts in _gathered(node, found, raw):
            yield piece, _grid(piece, parts, raw)


def _gathered(node: str, pieces: list[Piece], raw: RawSamples) -> Iterator[tuple[Piece, dict[str, list[pl.DataFrame]]]]:
    """Yields each piece with its samples, once the files have passed its end. Shared GPUs' samples are left out."""
    waiting = sorted(pieces, key=lambda piece: -piece.start_ms)
    begun: list[tuple[Piece, dict[str, list[pl.DataFrame]]]] = []
    for first_ms, rows in raw.chunks("samples", node, [(p.start_ms, p.end_ms) for p in pieces], _COLUMNS):
        last_ms = rows.select(pl.max("time")).item()
        while waiting and waiting[-1].start_ms < last_ms:
            begun.append((waiting.pop(), defaultdict(list)))
        yield from (item for item in begun if item[0].end_ms < first_ms)
        begun = [item for item in begun if item[0].end_ms >= first_ms]
        rows = rows.filter(holders=1).select(*_KEYS, "time", pl.col("interval_ms").cast(pl.Int32), **_SERIES)
        series = rows.partition_by(_KEYS, as_dict=True, include_key=False)
        for piece, parts in begun:
            for gpu in piece.gpus:
                if (found := series.get((piece.source, gpu, piece.job))) is not None:
                    since, until = found["time"].search_sorted(pl.Series([piece.start_ms, piece.end_ms]), "right")
                    parts[gpu] += [found[since:until]] if since < until else []
    yield from begun
    yield from ((piece, {}) for piece in waiting)


def _grid(piece: Piece, parts: dict[str, list[pl.DataFrame]], raw: RawSamples) -> Grid:
    frames = {gpu: pl.concat(found, rechunk=False) for gpu, found in parts.items() if found}
    parts.clear()
    if not frames:
        return Grid(_FINEST_MS, ACTIVITIES[0], {})
    fullest = max(frames.values(), key=len)
    step_ms = max(_FINEST_MS, round(float(np.median(fullest["interval_ms"].to_numpy()))))
    activity = "sm" if 2 * fullest["sm"].count() >= fullest["busy"].count() else "busy"
    first_ms = min(frame["time"][0] for frame in frames.values())
    length = (max(frame["time"][-1] for frame in frames.values()) - first_ms + step_ms // 2) // step_ms + 1
    gpus: dict[str, dict[str, Series]] = {}
    while frames:
        gpu, frame = frames.popitem()
        places = ((frame["time"].to_numpy() - first_ms + step_ms // 2) // step_ms).clip(0, length - 1)
        gpus[gpu] = {}
        for name, column in (("activity", activity), *zip(LINKS, LINKS, strict=True)):
            if name == "activity" or frame[column].max():
                gpus[gpu][name] = np.full(length, np.nan, np.float32)
                gpus[gpu][name][places] = frame[column].to_numpy()
    network = _network(piece, raw, first_ms, step_ms, length) if piece.has_node_alone else ()
    return Grid(step_ms, activity, dict(sorted(gpus.items())), *network)


def _network(piece: Piece, raw: RawSamples, first_ms: int, step_ms: int, length: int) -> tuple[Series, int] | tuple[()]:
    rates = [f"{name}_mib_s" for name in NETWORK]
    spans = [(piece.start_ms, piece.end_ms)]
    chunks = [rows for _, rows in raw.chunks("host_samples", piece.node, spans, ["interval_ms", *rates])]
    if not chunks:
        return ()
    rows = pl.concat(chunks).filter(pl.any_horizontal(pl.col(rates).is_not_null())).sort("time")
    if rows.is_empty():
        return ()
    times, intervals, values = rows.select("time", "interval_ms", pl.sum_horizontal(rates)).to_numpy().T
    middles = first_ms + step_ms * (np.arange(length) - 0.5)
    reading = np.searchsorted(times, middles).clip(max=len(times) - 1)
    covered = (middles <= times[reading]) & (middles > (times - intervals)[reading])
    series = np.where(covered, values[reading], np.nan).astype(np.float32)
    return series, max(1, round(float(np.median(intervals)) / step_ms))
