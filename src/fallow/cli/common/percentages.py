"""Options whose names end in -pct."""

from fallow.model.errors import InputError


def percentage(text: str, flag: str) -> float:
    """Parse a percentage. `2` and `2%` are the same."""
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError as error:
        raise InputError(f"{flag}: {text!r} is not a percentage such as 2 or 2%.") from error
