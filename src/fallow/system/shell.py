"""The words, variables and shell of the commands that Fallow runs for a user."""

import os
import shutil
from collections.abc import Mapping


def variables_of(environment: Mapping[bytes, bytes]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}


def storable(word: str) -> str:
    """Escapes bytes that are not UTF-8, since neither JSON nor MessagePack can hold them."""
    return os.fsencode(word).decode(errors="backslashreplace")


def find_shell() -> list[str]:
    """Bash with pipefail, else /bin/sh. Without pipefail, `train | tee log` would hide a failure."""
    return [bash, "-o", "pipefail"] if (bash := shutil.which("bash")) else ["/bin/sh"]
