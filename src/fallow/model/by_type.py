"""Options that have a value for each type of GPU."""

import math
from collections.abc import Mapping

from fallow.model.errors import InputError

# Stands for every type of GPU that has no value of its own.
ANY = ""
ByType = Mapping[str, float]
_LARGEST = 1e9


def checked_by_type(values: ByType, flag: str) -> dict[str, float]:
    return {kind.lower(): check_positive(value, flag) for kind, value in values.items()}


def of_type(values: ByType, gpu_type: str) -> float | None:
    return values.get(gpu_type, values.get(ANY))


def check_positive(value: float, name: str) -> float:
    if not (isinstance(value, int | float) and math.isfinite(value) and 1 / _LARGEST <= value <= _LARGEST):
        raise InputError(f"{name} must be a number above 0 and under a billion, not {value!r}.")
    return value
