"""The gate for NVML calls."""

from collections.abc import Callable
from typing import Any

import pynvml

FAILED = pynvml.NVML_ERROR_NOT_SUPPORTED


def ask(function: Callable[..., Any], *arguments: object) -> Any:
    """The result of one of nvidia-ml-py's functions, or None if the card or the driver cannot give it."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def direct(name: str) -> Callable[..., int]:
    """The library's own function, which returns a status. The wrappers build new structs at every call, which costs
    more than the rest of a tick."""
    return getattr(pynvml.nvmlLib, name, refuse)


def refuse(*_: object) -> int:
    return int(FAILED)


def view(struct: Any, field: str, code: Any) -> Any:
    """Item 0 is the struct's field, read without nvidia-ml-py's slow attribute access."""
    return memoryview(struct).cast("B")[getattr(type(struct), field).offset :].cast(code)
