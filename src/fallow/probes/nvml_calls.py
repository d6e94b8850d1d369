"""Helpers through which NVML calls go."""

from collections.abc import Callable
from typing import Any

import pynvml

from fallow.probes.sources import Call


def ask(function: Callable[..., Any], *arguments: object) -> Any:
    """The result of one of nvidia-ml-py's functions, or None if the GPU or the driver cannot give it."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def direct(name: str, *arguments: object) -> Call | None:
    """A call of the library's own function, on nvidia-ml-py's handles and structs. None if the driver lacks it."""
    return Call(getattr(pynvml.nvmlLib, name), *arguments) if hasattr(pynvml.nvmlLib, name) else None


def view(struct: Any, field: str, code: Any) -> Any:
    """The struct's memory from a field on, as numbers of one type."""
    return memoryview(struct).cast("B")[getattr(type(struct), field).offset :].cast(code)
