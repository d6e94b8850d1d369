"""Running Slurm's client commands."""

import os
import shlex
import shutil
import subprocess

from fallow.model.errors import FallowError

TIMEOUT_S = 1800


def installed(program: str) -> bool:
    return shutil.which(program) is not None


def run(command: list[str], timeout_s: float = TIMEOUT_S) -> bytes:
    """The command's output, with times in Unix seconds. A failure reports the command, its status and its errors."""
    # Users set these variables to change the commands' defaults, which would change what is parsed.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SACCT_", "SQUEUE_"))}
    environment |= {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC", "SLURM_BITSTR_LEN": "0"}
    shown = shlex.join(command).replace("\x1f", "\\x1f")
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, stdin=subprocess.DEVNULL, timeout=timeout_s
        )
    except subprocess.TimeoutExpired as error:
        raise FallowError(f"`{shown}` gave no answer in {timeout_s:.0f} s.") from error
    except OSError as error:
        raise FallowError(f"cannot run `{command[0]}`: {error.strerror}.") from error
    if done.returncode:
        errors = (done.stderr or done.stdout).decode(errors="replace").strip()[-2000:]
        raise FallowError(f"`{shown}` failed with status {done.returncode}: {errors}")
    return done.stdout
