"""Evenly spaced values, with NaN for what is missing."""

import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.float32]
Mask = NDArray[np.bool_]


def moving_mean(values: Series, width: int) -> Series:
    """The centred moving mean of the known values. NaN where under half of the window is known."""
    if width <= 1:
        return values
    known = ~np.isnan(values)
    sums, counts = _window_sums(np.where(known, values, 0), width), _window_sums(known, width)
    return _means(sums, counts, width / 2)


def binned(values: Series, width: int) -> Series:
    """The mean of each `width` values. NaN where under half of them are known."""
    if width <= 1:
        return values
    rows, ones = values[: len(values) // width * width].reshape(-1, width), np.ones(width, np.float32)
    known = ~np.isnan(rows)
    return _means(np.where(known, rows, 0) @ ones, known @ ones, width / 2)


def bridged(values: Series, longest: int) -> Series:
    """Fills each gap of up to `longest` values by linear interpolation."""
    missing = np.isnan(values)
    if not missing.any() or missing.all():
        return values
    holes, known = np.flatnonzero(missing), np.flatnonzero(~missing)
    after = holes - np.arange(len(holes))
    inside = (after > 0) & (after < len(known))
    holes, left, right = holes[inside], known[after[inside] - 1], known[after[inside]]
    line = values[left] + (values[right] - values[left]) * (holes - left) / (right - left)
    result = values.copy()
    result[holes] = np.where(right - left <= longest + 1, line, np.nan)
    return result


def mean_where(values: Series, mask: Mask) -> float | None:
    chosen = mask & ~np.isnan(values)
    count = np.count_nonzero(chosen)
    return float(np.where(chosen, values, 0).sum() / count) if count else None


def _window_sums(values: Series | Mask, width: int) -> Series:
    totals = np.zeros(len(values) + width)
    first = width // 2 + 1
    np.cumsum(values, out=totals[first : first + len(values)], dtype=np.float64)
    totals[first + len(values) :] = totals[first + len(values) - 1]
    return (totals[width:] - totals[:-width]).astype(np.float32)


def _means(sums: Series, counts: Series, least: float) -> Series:
    return np.where(counts >= least, sums / np.maximum(counts, 1), np.nan).astype(np.float32, copy=False)
