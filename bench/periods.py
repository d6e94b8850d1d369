"""How often the detector finds generated periods, and how often it finds one where there is none.

usage: python bench/periods.py [SERIES]     1,000 of each kind, unless told otherwise.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.standin.signals import APERIODIC, aperiodic, periodic, periods_found
from run import verdict

RATES = {"100 ms": 1, "1 s": 10, "30 s": 300}
BANDS = {"0.5 s to 5 s": 5, "5 s to 2 min": 120, "2 min to 30 min": float("inf")}


def outcome(true_s, found):
    return "none" if not found else "right" if any(abs(s / true_s - 1) <= 0.03 for s in found) else "wrong"


def main(count=1000):
    seeds = range(1_000_000, 1_000_000 + int(count))
    outcomes = {(rate, band): [] for rate in RATES for band in BANDS}
    for seed in seeds:
        true_s, values = periodic(seed)
        band = next(band for band, below in BANDS.items() if true_s < below)
        for rate, every in RATES.items():
            outcomes[rate, band].append(outcome(true_s, periods_found(values, every)))
    for (rate, band), found in outcomes.items():
        right, wrong = (100 * found.count(kind) / len(found) for kind in ("right", "wrong"))
        print(f"Sampled every {rate}, periods of {band}: {right:.1f}% found, {wrong:.1f}% wrong, of {len(found)}")
    right = sum(outcomes["100 ms", band].count("right") for band in BANDS) / len(seeds)
    results = {f"Found within 3%: {right:.1%}; at least 95%": right >= 0.95}
    for kind in APERIODIC:
        alarms = sum(bool(periods_found(aperiodic(kind, seed))) for seed in seeds) / len(seeds)
        results[f"False alarms on {kind}: {alarms:.1%}; at most 1%"] = alarms <= 0.01
    for text, met in results.items():
        print(f"{text}: {verdict(met)}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
