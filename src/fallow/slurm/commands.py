"""Running Slurm's client commands."""

import os
import shlex
import shutil
import subprocess

from fallow.model.errors import FallowError

TIMEOUT_S = 1800
# These change a command's defaults: what it prints, which jobs it acts on, or which cluster it asks. With one of them
# set, scancel can succeed and do nothing. SLURM_CONF, SLURM_CONF_SERVER and what authentication needs all stay.
_CLEARED_PREFIXES = ("SACCT_", "SACCTMGR_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_", "SSHARE_")
_CLEARED = ("SLURM_CLUSTERS", "SLURM_DEBUG_FLAGS", "SLURM_JSON", "SLURM_YAML")
# Under FederationParameters=fed_display, scontrol would show the other clusters' nodes and partitions too.
_SET = {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC", "SLURM_BITSTR_LEN": "0", "SCONTROL_LOCAL": "1"}


class NoAnswerError(FallowError):
    """Slurm did not answer in time, so it may or may not have done what was asked."""


def installed(program: str) -> bool:
    return shutil.which(program) is not None


def run(command: list[str], timeout_s: float = TIMEOUT_S) -> bytes:
    """The command's output, with times in Unix seconds. A failure reports the command, its status and its errors."""
    kept = (name for name in os.environ if not (name in _CLEARED or name.startswith(_CLEARED_PREFIXES)))
    environment = {name: os.environ[name] for name in kept} | _SET
    shown = shlex.join(command).replace("\x1f", "\\x1f")
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, stdin=subprocess.DEVNULL, timeout=timeout_s
        )
    except subprocess.TimeoutExpired as error:
        raise NoAnswerError(f"`{shown}` gave no answer in {timeout_s:.0f} s.") from error
    except OSError as error:
        raise FallowError(f"cannot run `{command[0]}`: {error.strerror}.") from error
    if done.returncode:
        errors = (done.stderr or done.stdout).decode(errors="replace").strip()[-2000:]
        kind = NoAnswerError if "Socket timed out" in errors else FallowError
        raise kind(f"`{shown}` failed with status {done.returncode}: {errors}")
    return done.stdout
