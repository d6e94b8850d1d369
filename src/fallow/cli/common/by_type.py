"""Options that give a value for each type of GPU, as [TYPE=]VALUE."""

import re
from collections.abc import Callable

from fallow.model.errors import InputError


def typed_items(values: list[str] | None) -> list[str]:
    """Split values at commas, but only before a TYPE=, so that 1,500 is not taken for two numbers."""
    return [item.strip() for value in values or [] for item in re.split(r",(?=[^,=]*[a-zA-Z][^,=]*=)", value)]


def number(text: str, flag: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{flag}: {text!r} is not a number such as 30 or 2.5.") from None


def by_type(values: list[str] | None, flag: str, parse: Callable[[str, str], float] = number) -> dict[str, float]:
    found: dict[str, float] = {}
    for gpu_type, _, text in (item.rpartition("=") for item in typed_items(values)):
        # NaN equals nothing, and is refused later with its own message.
        if found.setdefault(gpu_type.strip().lower(), value := parse(text, flag)) != value == value:
            raise InputError(f"{flag} is given twice for {gpu_type or 'every GPU'}.")
    return found
