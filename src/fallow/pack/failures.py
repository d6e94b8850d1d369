"""Whether a command that failed beside others may have failed because of them."""

import re
import signal

from fallow.pack.journal import Outcome

_NO_MEMORY = re.compile(
    rb"(?i)out[ _]?of[ _]?memory|\bOOM\b|RESOURCE_?EXHAUSTED|cudaErrorMemoryAllocation|ALLOC(?:ATION)?_FAILED|bad_alloc"
    rb"|failed to allocate|cannot allocate memory|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_(?:NOT_INIT|INTERNAL)"
    rb"|MemoryError|unable to find a valid cuDNN algorithm"
)
# What a card in exclusive mode says to a second process.
_TAKEN = re.compile(rb"(?i)busy or unavailable|DEVICE_?S?_?UNAVAILABLE")
_FATAL = re.compile(
    rb"(?i)illegal[ _](?:memory access|address|instruction)|launch[ _]fail|misaligned[ _]address|device-side assert"
    rb"|CUDA_ERROR_MPS|cudaErrorMps|MPS (?:server|client)"
)
_HIDES_ERRORS = re.compile(rb"2>>?\s*[^&\s]|&>|>&\s*[^\d\s]|>\s*\S+\s+2>&1")
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


def blame_on_neighbours(script: bytes, status: int, output: bytes, *, card_was_full: bool) -> Outcome | None:
    """The kernel kills for want of host memory. Errors that went to another file may have been about memory too."""
    if _TAKEN.search(output):
        return "card_taken"
    if _NO_MEMORY.search(output) or status in _KILLED or card_was_full or _HIDES_ERRORS.search(script):
        return "out_of_memory"
    return None


def may_harm_mps(status: int, output: bytes) -> bool:
    """A fatal fault reaches every client of the card, and so can the death of one with work in flight."""
    return status < 0 or 128 < status <= 128 + signal.SIGRTMAX or bool(status and _FATAL.search(output))
