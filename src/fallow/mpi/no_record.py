"""Why a launch left no record."""

import shutil
import struct
from pathlib import Path

from fallow.mpi.launch import Facts

_PT_INTERP = 3


def why_no_records(folder: Path, facts: Facts) -> str:
    if (wrong := folder / "wrong-mpi").exists():
        found = " ".join(wrong.read_text(errors="replace").split()) or "an unknown MPI"
        return (
            f"wrong MPI: the program uses {found}, but Fallow's library was built with {facts.compiler}, of "
            f"{facts.family}. The program ran without it. Name the program's own compiler with --mpicc."
        )
    if any(folder.glob("launch-*")):
        return f"the ranks started, but no record of theirs in {folder} can be read. Its disk may be full."
    if static := next(filter(_is_static, facts.command), None):
        return f"no MPI calls were seen: {static} is a static binary, so nothing can be preloaded. Link it dynamically."
    if facts.exit_status:
        return "no MPI calls were seen: the launch failed before any rank had finished MPI_Init."
    return (
        "no MPI calls were seen. The program may not call MPI_Init, or has its MPI linked in statically, or the "
        f"launcher drops LD_PRELOAD, or the ranks' nodes cannot see {folder.parent} (FALLOW_MPI_CACHE moves it)."
    )


def _is_static(word: str) -> bool:
    """Whether the word names a static binary: a 64-bit program without a loader."""
    try:
        with Path(shutil.which(word) or "").open("rb") as file:
            head = file.read(65536)
        if not head.startswith(b"\x7fELF\x02\x01"):
            return False
        table, size, count = struct.unpack_from("<Q14xHH", head, 32)
        return all(struct.unpack_from("<I", head, table + nth * size)[0] != _PT_INTERP for nth in range(count))
    except (OSError, struct.error):
        return False
