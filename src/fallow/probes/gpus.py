"""Opening whichever vendor's library finds GPUs."""

from collections.abc import Callable

from fallow.probes.amd import AmdSmi
from fallow.probes.base import Library, ProbeOptions, Unavailable
from fallow.probes.nvml import Nvml


def open_library(options: ProbeOptions, touching: Callable[[int], None]) -> tuple[Library | None, dict[str, str]]:
    """The library, and why each probe that was tried is not in use. `touching` gets a GPU's index before calls."""
    declined: dict[str, str] = {}
    for name, kind in (("nvml", Nvml), ("amd-smi", AmdSmi)):
        if options.probe is None or (options.probe == "amd-smi") == (name == "amd-smi"):
            try:
                library = kind(options, touching)
                return library, declined | library.declined
            except Unavailable as error:
                declined[name] = str(error)
    return None, declined
