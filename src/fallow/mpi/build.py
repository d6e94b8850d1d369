"""Choosing the MPI compiler for a launch, and building the library with it once."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fallow.model.errors import FallowError, InputError

SOURCES = Path(__file__).with_name("native")
FLAGS = ("-std=gnu11", "-O2", "-fno-tree-vectorize", "-fPIC", "-fexceptions", "-fvisibility=hidden", "-Wall", "-Wextra")
OPEN_MPI, MPICH = "Open MPI", "MPICH"
_OTHER_NAMES = ("mpicc", "mpicc.openmpi", "mpicc.mpich", "mpiicx", "mpiicc")
_LAUNCHER = re.compile(r"(?:mpirun|mpiexec|orterun|prterun)(\..*)?")
# How to recognise each MPI: by the library that a program links, or by a launcher's real name.
_SIGNS = {
    OPEN_MPI: re.compile(rb"libmpi(?:_mpifh|_usempif08|_cxx)?\.so\.[24]0\0|^(?:orterun|prterun)$"),
    MPICH: re.compile(rb"libmpi(?:ch)?(?:fort|cxx)?\.so\.12\0|hydra$"),
}
_HEAD_BYTES = 8 << 20
_LIBC = "CS_GNU_LIBC_VERSION"


@dataclass(frozen=True)
class Compiler:
    """An MPI compiler wrapper. `command` is what it prints for -show."""

    path: str
    implementation: str
    command: str


def choose_compiler(launch: Sequence[str], named: str | None, variables: Mapping[str, str]) -> Compiler:
    """The named compiler, else the first whose MPI matches the launch's program or launcher."""
    search = variables.get("PATH")
    if name := named or variables.get("MPICC"):
        if compiler := _describe(name, variables):
            return compiler
        problem = "is not an MPI compiler wrapper" if shutil.which(name, path=search) else "was not found"
        raise InputError(f"{name} {problem}. Name the mpicc of the program's MPI with --mpicc.")
    wanted, first = _implementation_of(launch, search), None
    for name in [*_beside_launcher(launch, search), *_OTHER_NAMES]:
        if compiler := _describe(name, variables):
            if wanted in (None, compiler.implementation):
                return compiler
            first = first or compiler
    advice = "Load the program's MPI module, or name its compiler with --mpicc."
    if first:
        raise InputError(f"the launch uses {wanted}, but {first.path} is of {first.implementation}. {advice}")
    problem = "no MPI compiler was found: mpicc is not on the PATH. Fallow needs it once, to build its library."
    raise InputError(f"{problem} {advice}")


def library_path(compiler: Compiler, cache: Path, variables: Mapping[str, str]) -> Path:
    extra = _extra_flags(variables)
    wrapper = Path(compiler.path).stat()
    facts = (compiler, wrapper.st_mtime_ns, wrapper.st_size, FLAGS, extra, platform.machine(), os.confstr(_LIBC))
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return cache / f"libfallow-{compiler.implementation.lower().replace(' ', '')}-{digest.hexdigest()[:16]}.so"


def built_library(compiler: Compiler, cache: Path, variables: Mapping[str, str]) -> Path:
    if not (library := library_path(compiler, cache, variables)).exists():
        with tempfile.TemporaryDirectory(dir=cache, prefix="build-") as folder:
            _build(compiler, _extra_flags(variables), Path(folder), variables).replace(library)
    return library


def _extra_flags(variables: Mapping[str, str]) -> list[str]:
    return shlex.split(variables.get("FALLOW_MPI_CFLAGS", ""))


def _build(compiler: Compiler, extra: list[str], folder: Path, variables: Mapping[str, str]) -> Path:
    def run(command: list[str]) -> None:
        try:
            done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
            said = done.stderr.decode(errors="replace").strip() or "it failed" if done.returncode else None
        except OSError as error:
            said = error.strerror
        if said:
            raise FallowError(f"{compiler.path} could not build Fallow's MPI library:\n{said[:2000]}")

    plain = shlex.split(compiler.command)[0]
    if not shutil.which(plain, path=variables.get("PATH")):
        advice = "Load its module, or run this once where it is."
        raise InputError(f"there is no C compiler: {compiler.path} needs {plain}. {advice}")
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(run, ([compiler.path, *FLAGS, *extra, "-c", str(source)] for source in SOURCES.glob("*.c"))))
    # Link with the plain compiler: the wrapper would add its MPI, and so load that into every process of the launch.
    run([plain, "-shared", *extra, "-o", "library.so", *sorted(map(str, folder.glob("*.o"))), "-pthread", "-ldl"])
    return folder / "library.so"


def _describe(name: str, variables: Mapping[str, str]) -> Compiler | None:
    def ask(flag: str) -> str:
        try:
            done = subprocess.run([path, flag], env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError:
            return ""
        return "" if done.returncode else done.stdout.decode(errors="replace").strip()

    if not (found := shutil.which(name, path=variables.get("PATH"))):
        return None
    path = str(Path(found).absolute())
    if "mpi" not in (command := ask("-show")):
        return None
    return Compiler(path, OPEN_MPI if "Open MPI" in ask("--showme:version") else MPICH, command)


def _files(launch: Sequence[str], search: str | None) -> Iterator[Path]:
    """The executables that the launch names. Each word is also split, since it may be a script for `sh -c`."""
    words = [piece for word in launch for piece in dict.fromkeys([word, *re.split(r"[\s;&|]+", word)])]
    return (Path(found) for word in words if (found := shutil.which(word, path=search)))


def _beside_launcher(launch: Sequence[str], search: str | None) -> Iterator[str]:
    for path in _files(launch, search):
        if named := _LAUNCHER.fullmatch(path.name):
            yield from (str(path.with_name(f"mpicc{ending}")) for ending in (named[1], "") if ending is not None)


def _implementation_of(launch: Sequence[str], search: str | None) -> str | None:
    """The MPI that the launch uses, judged by the program, or else by the launcher."""
    for path in reversed(list(_files(launch, search))):
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        except OSError:
            continue
        for implementation, sign in _SIGNS.items():
            if sign.search(os.fsencode(path.resolve().name)) or (head.startswith(b"\x7fELF") and sign.search(head)):
                return implementation
    return None
