"""Writing the folders of `recommend` and `whatif`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fallow.api.measurements import jobs_with_needs
from fallow.ingest.inputs import Inputs
from fallow.model.errors import FallowError, InputError, attempting
from fallow.model.jobs.history import History
from fallow.recommend.slurm_files.table import Table, make_table
from fallow.recommend.slurm_files.writing import SlurmFiles
from fallow.report.scenarios.folder import FILE_NAMES, READ_BY_SLURM, SCENARIO, UNDO
from fallow.system.access import PRIVATE, PUBLIC
from fallow.system.files import check_writable, keep_aside, write_text


def table_for(inputs: Inputs, history: History, written: list[SlurmFiles]) -> Table | None:
    """The submit module's table, if any of the files have a module."""
    if not any(files.module for files in written):
        return None
    shares = any(files.shards for files in written)
    everyone = jobs_with_needs(inputs, history, history.jobs, lambda _: None) if shares else history.jobs
    return make_table(everyone, now=int(inputs.now().timestamp()))


def check_folder(out: Path, mark: str, command: str) -> None:
    """Fail now, and not after the replays. Only a folder that has its `mark` may have its files replaced."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder to write.")
    check_writable(out / mark if out.is_dir() else out)
    if not (out / mark).exists() and (taken := [name for name in FILE_NAMES if (out / name).exists()]):
        raise InputError(f"{out} already holds a {taken[0]} that is not from `fallow {command}`. Name another folder.")


def write_folders(out: Path, folders: Mapping[str, Mapping[str, str]], mark: str, command: str) -> None:
    """`folders` has each one's texts, by its path in `out`. An earlier run's files go, except its undo files."""
    check_folder(out, mark, command)
    with attempting(f"write to {out}", kind=FallowError):
        out.mkdir(exist_ok=True)
        for path in folders.keys() - {""}:
            if (out / path).exists():
                check_folder(out / path, SCENARIO, command)
        for folder in _earlier_folders(out, folders) if (out / mark).exists() else ():
            _replace_files(folder, {})
            with suppress(OSError):
                folder.rmdir()
        for path, texts in folders.items():
            (out / path).mkdir(parents=True, exist_ok=True)
            _replace_files(out / path, texts)


def _earlier_folders(out: Path, kept: Iterable[str]) -> set[Path]:
    marks = (mark for within in (".", "plan", "scenarios") for mark in (out / within).glob(f"[0-9]*/{SCENARIO}"))
    return {mark.parent for mark in marks} - {out / path for path in kept}


def _replace_files(folder: Path, texts: Mapping[str, str]) -> None:
    # An earlier change may be in force, and its undo file records the settings before it.
    if (folder / UNDO).exists() and (folder / UNDO).read_text(errors="replace") != texts.get(UNDO):
        keep_aside(folder / UNDO)
    for name in FILE_NAMES:
        if name in texts:
            write_text(folder / name, texts[name], PUBLIC if name in READ_BY_SLURM else PRIVATE)
        else:
            (folder / name).unlink(missing_ok=True)
