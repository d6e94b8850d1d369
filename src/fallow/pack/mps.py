"""A private MPS server for one GPU."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from fallow.model.errors import FallowError, InputError
from fallow.probes.processes import signal_all

CONTROL = "nvidia-cuda-mps-control"
MOST_CLIENTS = 48
_ANSWER_S = 10


def find_control() -> str:
    if not (program := shutil.which(CONTROL)):
        raise InputError(f"--mps needs {CONTROL}, which comes with the driver and is not on the PATH. Leave --mps out.")
    return program


class MpsServer:
    """The control daemon starts the server when the first client calls. Clients find it through `variables`."""

    def __init__(self, gpu_uuid: str, logs: Path, environment: Mapping[bytes, bytes]) -> None:
        self._program, self._logs = find_control(), logs.absolute()
        # A socket's path must be short, and on a local file system.
        self._pipes = tempfile.TemporaryDirectory(prefix="fallow-mps-", dir="/tmp", ignore_cleanup_errors=True)
        self.variables = {b"CUDA_MPS_PIPE_DIRECTORY": os.fsencode(self._pipes.name)}
        own = {b"CUDA_MPS_LOG_DIRECTORY": os.fsencode(self._logs), b"CUDA_VISIBLE_DEVICES": gpu_uuid.encode()}
        self._environment = {**environment, **self.variables, **own}
        self._daemon: subprocess.Popen[bytes] | None = None
        self._servers: set[int] = set()

    def start(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        with (self._logs / "daemon.log").open("ab") as log:
            self._daemon = subprocess.Popen(
                [self._program, "-f"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline, self._servers = time.monotonic() + _ANSWER_S, set()
        while self._ask("get_server_list") is None:
            if self._daemon.poll() is not None or time.monotonic() > deadline:
                said = " ".join(file.read_text(errors="replace")[-300:].strip() for file in self._logs.glob("*.log"))
                raise FallowError(f"the MPS server did not start. Try without --mps. {said}".strip())
            time.sleep(0.05)

    def has_faulted(self) -> bool:
        """Whether the server has gone, has stopped answering, or reports a fault."""
        listed = self._ask("get_server_list")
        if listed is None or self._servers - _pids(listed):
            return True
        self._servers = _pids(listed)
        return any("FAULT" in (self._ask(f"get_server_status {server}") or "") for server in self._servers)

    def end_clients(self, among: Collection[int] | None) -> None:
        """Stop the clients' GPU work before they are killed: one that dies with work in flight can corrupt others."""
        for server in _pids(self._ask("get_server_list")):
            for client in _pids(self._ask(f"get_client_list {server}")):
                # Give up on a server that does not answer, or each further call would time out too.
                if (among is None or client in among) and self._ask(f"terminate_client {server} {client}") is None:
                    return

    def stop(self) -> None:
        daemon, self._daemon = self._daemon, None
        if daemon:
            if self._ask("quit") is not None:
                with suppress(subprocess.TimeoutExpired):
                    daemon.wait(_ANSWER_S)
            # The server stays in the daemon's process group.
            signal_all({-daemon.pid}, signal.SIGKILL)
            daemon.wait()
            for file in Path(self._pipes.name).iterdir():
                file.unlink(missing_ok=True)

    def close(self) -> None:
        self.stop()
        self._pipes.cleanup()

    def _ask(self, order: str) -> str | None:
        """Send a control command, in its own session so that Ctrl-C does not cut it short. None if it fails."""
        try:
            return subprocess.run(
                [self._program],
                input=f"{order}\n",
                env=self._environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_ANSWER_S,
                check=True,
                start_new_session=True,
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return None


def _pids(listing: str | None) -> set[int]:
    return {int(word) for word in (listing or "").split() if word.isdecimal()}
