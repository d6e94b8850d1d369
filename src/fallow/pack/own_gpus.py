"""Which of the visible GPUs a worker uses, and in which groups."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from fallow.model.errors import InputError
from fallow.model.units import counted
from fallow.monitor.options import this_node
from fallow.pack.gpu_use import Gpu


@contextmanager
def own_groups(gpus: Sequence[Gpu], size: int, sweep: Path, job: str) -> Iterator[list[list[Gpu]]]:
    """Groups that no other worker of the sweep uses: two would each fill the same GPU. Free GPUs go together."""
    if len(gpus) < size:
        raise InputError(f"--gpus-per-command is {size}, but pack has {counted(len(gpus), 'GPU')} here.")
    ordered, own = sorted(gpus, key=lambda gpu: size > 1 and gpu.is_taken), []
    with ExitStack() as stack:
        for group in (ordered[first : first + size] for first in range(0, len(ordered) - size + 1, size)):
            name = os.fsencode(f"{sweep.resolve()} {job} {this_node()} {group[0].device.uuid}")
            with suppress(OSError):
                stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0fallow-pack-{sha256(name).hexdigest()}")
                own.append(group)
        yield own
