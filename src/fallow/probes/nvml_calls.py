"""Helpers through which NVML calls go."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from fallow.probes.sources import Call

# The errors that say that a call will never work here. Any other may pass, as while the driver starts.
_LASTING = (
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
# Newer versions of nvidia-ml-py raise this, which is no NVMLError, for a call that the driver lacks.
_MISMATCH = getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError_FunctionNotFound)


def ask(function: Callable[..., Any], *arguments: object) -> Any:
    """The result of one of nvidia-ml-py's functions, or None if the GPU or the driver cannot give it."""
    try:
        return function(*arguments)
    except (pynvml.NVMLError, _MISMATCH):
        return None


def is_offered(function: Callable[..., Any], *arguments: object) -> bool:
    """Whether one of nvidia-ml-py's functions works now, or may later."""
    try:
        function(*arguments)
    except pynvml.NVMLError as error:
        return not is_lasting(error.value)
    except _MISMATCH:
        return False
    return True


def is_lasting(status: int) -> bool:
    return status in _LASTING


def status_of(name: str, *arguments: object) -> int:
    """Calls the library's own function once. Structs are passed by address."""
    if not hasattr(pynvml.nvmlLib, name):
        return int(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    passed = (ctypes.byref(value) if isinstance(value, ctypes.Structure) else value for value in arguments)
    return int(getattr(pynvml.nvmlLib, name)(*passed))


def direct(name: str, *arguments: object) -> Call | None:
    """A call of the library's own function, on nvidia-ml-py's handles and structs. None if the driver lacks it."""
    return Call(getattr(pynvml.nvmlLib, name), *arguments) if hasattr(pynvml.nvmlLib, name) else None


def view(struct: Any, field: str, code: Any) -> Any:
    """The struct's memory from a field on, as numbers of one type."""
    return memoryview(struct).cast("B")[getattr(type(struct), field).offset :].cast(code)
