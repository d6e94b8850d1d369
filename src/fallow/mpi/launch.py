"""The folder that a launch's ranks share, and the environment that leads them to it."""

import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from fallow.model.errors import InputError
from fallow.model.input_guards import decode_json
from fallow.mpi.build import OPEN_MPI, built_library, choose_compiler
from fallow.mpi.options import MpiOptions, ReclaimOptions, Strategy
from fallow.probes.python.layouts import LAYOUTS
from fallow.system.shell import storable

FORMAT_VERSION = 1
FACTS = "fallow-mpi.json"
_STRATEGIES = {None: 0, "sleep": 1, "adaptive": 2}
_KEEP_LEFTOVERS_S = 30 * 86400


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """What the ranks' own files do not say. `exit_status` is None until the launch has ended."""

    format_version: int
    command: list[str]
    start: datetime
    compiler: str
    family: str
    job_id: str | None
    strategy: Strategy | None = None
    budget_pct: float | None = None
    logs: str | None = None
    exit_status: int | None = None


class Launch:
    def __init__(
        self, command: Sequence[str], options: MpiOptions, reclaim: ReclaimOptions | None, variables: Mapping[str, str]
    ) -> None:
        self._variables, self._kept = variables, options.record is not None
        self._compiler = choose_compiler(command, options.mpicc, variables)
        self._scratch: Path | None = None
        home = next(filter(_is_usable, homes(variables)), None)
        if not home:
            # A fixed name in a folder that all can write to would let another user plant a library.
            home = self._scratch = Path(tempfile.mkdtemp(prefix="fallow-mpi-"))
        self._library = built_library(self._compiler, home, variables)
        self.folder = _empty_folder(Path(options.record)) if options.record else _new_run(home)
        self.facts = Facts(
            format_version=FORMAT_VERSION,
            command=list(map(storable, command)),
            start=datetime.now(UTC),
            compiler=self._compiler.path,
            family=self._compiler.implementation,
            job_id=variables.get("SLURM_JOB_ID") or None,
            strategy=reclaim.strategy if reclaim else None,
            budget_pct=reclaim.budget_pct if reclaim and reclaim.strategy == "adaptive" else None,
        )
        self.note()
        chosen = reclaim or ReclaimOptions()
        numbers = (chosen.budget_pct * 1e4, chosen.spin_s * 1e9, chosen.nap_s * 1e9)
        policy = [_STRATEGIES[self.facts.strategy], *map(round, numbers)]
        (self.folder / "policy").write_text(" ".join(map(str, policy)))
        (self.folder / "python").write_text("".join(map(_python_row, LAYOUTS)))

    def note(self, **changes: object) -> None:
        self.facts = facts = msgspec.structs.replace(self.facts, **changes)
        (self.folder / f".{FACTS}").write_bytes(msgspec.json.encode(facts))
        (self.folder / f".{FACTS}").replace(self.folder / FACTS)

    def environment(self) -> dict[bytes, bytes]:
        """The ranks' environment. The user's preloads go first, as sanitizers and other MPI tools need."""
        old = self._variables
        added = {
            "LD_PRELOAD": ":".join(filter(None, [old.get("LD_PRELOAD"), str(self._library)])),
            "FALLOW_MPI_RUN": str(self.folder),
            "ASAN_OPTIONS": ":".join(filter(None, ["verify_asan_link_order=0", old.get("ASAN_OPTIONS")])),
        }
        if self._compiler.implementation == OPEN_MPI:
            added |= self._forwarding(list(added))
        if old.get("SLURM_EXPORT_ENV", "ALL").split(",")[0].upper() != "ALL":
            kept = [] if old["SLURM_EXPORT_ENV"].upper() in ("NONE", "NIL") else [old["SLURM_EXPORT_ENV"]]
            added["SLURM_EXPORT_ENV"] = ",".join([*kept, *added])
        return {os.fsencode(name): os.fsencode(value) for name, value in {**old, **added}.items()}

    def clear(self, *, ran: bool) -> None:
        for folder in filter(None, [None if self._kept and ran else self.folder, self._scratch]):
            shutil.rmtree(folder, ignore_errors=True)

    def _forwarding(self, names: list[str]) -> dict[str, str]:
        """Make Open MPI forward `names`. A tuning file, unlike its list of variables, mixes with the user's -x."""
        listed, files = "OMPI_MCA_mca_base_env_list", "OMPI_MCA_mca_base_envar_file_prefix"
        if self._variables.get(listed):
            return {listed: ";".join([self._variables[listed], *names])}
        (self.folder / "forward").write_text("".join(f"-x {name}\n" for name in names))
        return {files: ",".join(filter(None, [self._variables.get(files), str(self.folder / "forward")]))}


def _python_row(minor: int) -> str:
    """What native/python.c needs to find a line of that release of Python."""
    at = LAYOUTS[minor]
    fields = minor, at.frame, at.frame_in_cframe, at.code, at.instruction, at.file, at.bytecode, at.ascii_data
    return " ".join(str(-1 if field is None else field) for field in fields) + "\n"


def homes(variables: Mapping[str, str]) -> Iterator[Path]:
    """The folders that may hold libraries and runs, best first. All nodes must see the chosen one."""
    if named := variables.get("FALLOW_MPI_CACHE"):
        yield Path(named).absolute()
    if cache := variables.get("XDG_CACHE_HOME"):
        yield Path(cache).absolute() / "fallow" / "mpi"
    if home := variables.get("HOME"):
        yield Path(home).absolute() / ".cache" / "fallow" / "mpi"


def latest_leftover(variables: Mapping[str, str]) -> Path:
    runs = [run for home in homes(variables) for run in home.glob(f"run-*/{FACTS}")]
    if not runs:
        raise InputError("no run is going on, and none was left behind. Name a folder that --record made.")
    return max(runs, key=lambda facts: facts.parent.name).parent


def read_facts(folder: Path) -> Facts:
    try:
        facts = decode_json((folder / FACTS).read_bytes(), Facts)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not a record of `fallow mpi`. Name a folder that --record made.") from error
    if facts.format_version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {facts.format_version}, from a newer Fallow. Upgrade Fallow.")
    return facts


def _is_usable(home: Path) -> bool:
    """Whether a library can be written to and preloaded from there. LD_PRELOAD cannot quote a space or colon."""
    with suppress(OSError):
        if not re.search(r"[\s:,]", str(home)):
            home.mkdir(parents=True, exist_ok=True)
            return os.access(home, os.W_OK) and not os.statvfs(home).f_flag & os.ST_NOEXEC
    return False


def _new_run(home: Path) -> Path:
    for old in home.glob("run-*"):
        with suppress(OSError):
            if all(time.time() - part.stat().st_mtime > _KEEP_LEFTOVERS_S for part in (old, *old.iterdir())):
                shutil.rmtree(old)
    folder = home / f"run-{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"
    folder.mkdir(mode=0o700)
    return folder


def _empty_folder(folder: Path) -> Path:
    if "," in str(folder.absolute()):
        raise InputError(f"--record: Open MPI cannot take the comma in {folder.absolute()}. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"--record: {folder} is not empty. Name a new folder.")
    except OSError as error:
        raise InputError(f"--record: cannot use {folder}: {error.strerror}.") from error
    return folder.absolute()
