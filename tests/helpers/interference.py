"""Cross-validating the interference model."""

from statistics import fmean

from fallow.sharing.interference import fit, mean_error


def left_out_error(pairs):
    """The cross-validated error: each program's pairs are predicted by a fit to the pairs without it."""
    names = {name for pair in pairs for name in (pair.a, pair.b)}
    return fmean(
        mean_error(fit([p for p in pairs if name not in (p.a, p.b)]), [p for p in pairs if name in (p.a, p.b)])
        for name in sorted(names)
    )
