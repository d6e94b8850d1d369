"""Whether a command that failed beside others may have failed because of them."""

import re
import signal

from fallow.pack.journal import Outcome

_NO_MEMORY = re.compile(
    rb"(?i)out[ _]?of[ _]?memory|\bOOM\b|RESOURCE_?EXHAUSTED|cudaErrorMemoryAllocation|ALLOC(?:ATION)?_FAILED|bad_alloc"
    rb"|failed to allocate|cannot allocate memory|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_(?:NOT_INIT|INTERNAL)"
    rb"|MemoryError|unable to find a valid cuDNN algorithm"
)
_NO_GPU_MEMORY = re.compile(
    rb"CUDA (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED: Out of memory"
)
# What a card in exclusive mode says to a second process.
_TAKEN = re.compile(rb"(?i)busy or unavailable|DEVICE_?S?_?UNAVAILABLE")
_FATAL = re.compile(
    rb"(?i)illegal[ _](?:memory access|address|instruction)|launch[ _]fail|misaligned[ _]address|device-side assert"
    rb"|CUDA_ERROR_MPS|cudaErrorMps|MPS (?:server|client)"
)
_HIDES_ERRORS = re.compile(rb"2>>?\s*[^&\s]|&>|>&\s*[^\d\s]|>\s*\S+\s+2>&1")


def blame_on_neighbours(script: bytes, status: int, output: bytes, *, used: float, neighbours: float) -> Outcome | None:
    """The kernel kills for want of host memory. Errors that went to another file may have been about memory too.

    `used` is the share of the card's memory that was in use, and `neighbours` the share that they held.
    A script can hide a step's failure, and a program that recovers may have chosen a smaller batch than it would alone.
    """
    if not status:
        return "crowded" if _NO_GPU_MEMORY.search(output) else None
    if _TAKEN.search(output):
        return "card_taken"
    is_unseen = neighbours > 0.1 and _HIDES_ERRORS.search(script)
    if _NO_MEMORY.search(output) or status == 128 + signal.SIGKILL or used > 0.97 or is_unseen:
        return "crowded"
    return None


def may_harm_mps(status: int, output: bytes) -> bool:
    """A fatal fault reaches every client of the card, and so can the death of one with work in flight."""
    return 128 < status <= 128 + signal.SIGRTMAX or bool(status and _FATAL.search(output))
