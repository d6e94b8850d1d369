"""Fallow on a real, otherwise idle NVIDIA GPU. It uses the first visible one, and changes none of its settings.

usage: python bench/gpu_check.py [readings] [starved] [cost] [slowdown] [light] [heavy] [overflow] [mps] [--shrink N]

All parts together are sized for under ten minutes. --shrink divides the work, for a dry run whose figures mean nothing.
"""

import argparse
import sys
import time

from gpu_pack import check_heavy, check_light, check_mps, check_overflow
from gpu_watch import check_cost, check_readings, check_slowdown, check_starved
from run import verdict

from fallow import check_machine

CHECKS = (
    check_readings,
    check_starved,
    check_cost,
    check_slowdown,
    check_light,
    check_heavy,
    check_overflow,
    check_mps,
)
PARTS = {check.__name__.removeprefix("check_"): check for check in CHECKS}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", type=PARTS.get)
    parser.add_argument("--shrink", type=int, default=1)
    options = parser.parse_args()
    if None in options.parts:
        parser.error(f"the parts are {', '.join(PARTS)}")
    checks = check_machine().checks
    if not any(check.area == "probes" and check.status == "works" and check.name != "amd-smi" for check in checks):
        sys.exit("There is no NVIDIA GPU here, so nothing was checked. See: fallow doctor")
    print(next(check.detail for check in checks if check.area == "gpus"))
    missed, began = False, time.monotonic()
    for check in options.parts or CHECKS:
        for text, met in check(options.shrink):
            line = text if met is None else f"{text}: {verdict(met)}"
            print(f"{time.monotonic() - began:3.0f} s  {line}", flush=True)
            missed |= met is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
