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
# The error that a second process gets on a GPU in exclusive mode.
_TAKEN = re.compile(rb"(?i)busy or unavailable|DEVICE_?S?_?UNAVAILABLE")
_FATAL = re.compile(
    rb"(?i)illegal[ _](?:memory access|address|instruction)|launch[ _]fail|misaligned[ _]address|device-side assert"
    rb"|CUDA_ERROR_MPS|cudaErrorMps|MPS (?:server|client)"
)
_HIDES_ERRORS = re.compile(rb"2>>?\s*[^&\s]|&>|>&\s*[^\d\s]|>\s*\S+\s+2>&1")


def blame_on_neighbours(script: bytes, status: int, output: bytes, *, used: float, neighbours: float) -> Outcome | None:
    """Return "crowded" or "card_taken" if the command's neighbours may have harmed it, else None.

    `used` is the share of GPU memory in use, and `neighbours` their share. SIGKILL may mean no host memory, and
    redirected errors may be about memory. Even exit status 0 may hide a failed step, or a retry with a smaller batch.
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
    """Whether this exit may have harmed the GPU's other MPS clients: a fatal fault, or death with work in flight."""
    return 128 < status <= 128 + signal.SIGRTMAX or bool(status and _FATAL.search(output))
