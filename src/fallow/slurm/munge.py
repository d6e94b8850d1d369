"""Proving who one is with MUNGE, which Slurm's own commands use."""

import hashlib
import re
import subprocess

from fallow.model.errors import FallowError

_TIMEOUT_S, _VALID_S = 10, 60
_CREDENTIAL = re.compile(r"MUNGE:[A-Za-z0-9+/=]{1,4000}:")
# munge.h: the daemon cannot be reached, or does not answer in time.
_NO_DAEMON = (6, 7)


def credential_for(request: str, server_user: str, socket: str | None) -> str:
    """A proof for this request alone. Only the server's user can read it, so it is of no use against Slurm."""
    done = _run(["munge", f"--restrict-uid={server_user}", f"--ttl={_VALID_S}"], _payload(request), socket)
    if done.returncode:
        raise FallowError(f"MUNGE gave no proof of who you are: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode().strip()


def proven_uid(credential: str, request: str, socket: str | None) -> int | None:
    """Whose proof this is. None if it is forged, too old, made for another request, or was used before."""
    if not _CREDENTIAL.fullmatch(credential):
        return None
    done = _run(["unmunge", "--keys=UID"], credential.encode(), socket)
    if done.returncode in _NO_DAEMON:
        raise FallowError(f"the portal cannot reach MUNGE: {done.stderr.decode(errors='replace').strip()}")
    found = re.fullmatch(rb"UID:[^\n]*\(([0-9]+)\)\n+" + re.escape(_payload(request)), done.stdout)
    return int(found[1]) if found and not done.returncode else None


def _payload(request: str) -> bytes:
    return b"fallow portal " + hashlib.sha256(request.encode()).hexdigest().encode()


def _run(command: list[str], given: bytes, socket: str | None) -> subprocess.CompletedProcess[bytes]:
    options = [f"--socket={socket}"] if socket else []
    try:
        return subprocess.run([*command, *options], input=given, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FallowError(f"cannot run `{command[0]}`: {getattr(error, 'strerror', 'it gave no answer')}.") from error
