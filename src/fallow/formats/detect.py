"""The registry of formats, and reading a file in the format that its content shows."""

from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

from fallow import formats
from fallow.formats.base import File, Format
from fallow.formats.text.files import STANDARD_INPUT, can_reread, decompressed, read_raw
from fallow.model.jobs.history import History
from fallow.model.options import ReadOptions
from fallow.model.progress import report_progress
from fallow.system.checksummed_records import is_recording


@cache
def registered_formats() -> dict[str, Format]:
    """The `FORMAT` of each module in this package that has one, by the module's name, in the order they are tried."""
    modules = (import_module(found.name) for found in walk_packages(formats.__path__, f"{formats.__name__}."))
    found = {module.__name__.rpartition(".")[2]: module.FORMAT for module in modules if hasattr(module, "FORMAT")}
    return dict(sorted(found.items(), key=lambda item: item[1].order))


def format_of(file: File) -> Format:
    return next(candidate for candidate in registered_formats().values() if candidate.recognises(file))


def read_file(path: Path | str, options: ReadOptions, name: str | None = None) -> History:
    """Reads a file in any known format. `name` is what messages call the file."""
    name = name or ("standard input" if str(path) == STANDARD_INPUT else str(path))
    report_progress(f"Reading {name}")
    raw = read_raw(path)
    # A recording unpacks itself, as far as it goes: it may still grow, or its writer may have been killed.
    data = raw if is_recording(raw) else decompressed(raw, name)
    file = File(name, data, options, raw, Path(path).absolute() if can_reread(path) else None)
    return format_of(file).read(file)
