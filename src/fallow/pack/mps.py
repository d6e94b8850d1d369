"""A private MPS server for one GPU."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from fallow.model.errors import FallowError, InputError
from fallow.probes.processes import is_alive, signal_all

CONTROL = "nvidia-cuda-mps-control"
MOST_CLIENTS = 48
_ANSWER_S, _SETTLING_S = 10, 0.3
_SERVER_ENDED = "exited with status"
# Debian keeps the server here, and the daemon looks for it on the PATH.
_SERVER_FOLDER = b"/usr/sbin"


def find_control() -> str:
    if not (program := shutil.which(CONTROL)):
        raise InputError(f"--mps needs {CONTROL}, which comes with the driver and is not on the PATH. Leave --mps out.")
    return program


class MpsServer:
    """A control daemon and its server. Clients find it through `variables`.

    The control program prints errors as it does answers, and exits with 0 after both.
    """

    def __init__(self, gpu_uuid: str, logs: Path, environment: Mapping[bytes, bytes]) -> None:
        self._program, self._logs = find_control(), logs.absolute()
        # A socket's path must be short, and on a local file system.
        self._pipes = tempfile.TemporaryDirectory(prefix="fallow-mps-", dir="/tmp", ignore_cleanup_errors=True)
        self.variables = {b"CUDA_MPS_PIPE_DIRECTORY": os.fsencode(self._pipes.name)}
        own = {b"CUDA_MPS_LOG_DIRECTORY": os.fsencode(self._logs), b"CUDA_VISIBLE_DEVICES": gpu_uuid.encode()}
        own[b"PATH"] = environment.get(b"PATH", b"/usr/bin") + b":" + _SERVER_FOLDER
        self._environment = {**environment, **self.variables, **own}
        self._daemon: subprocess.Popen[bytes] | None = None
        self._servers: set[int] = set()
        self._killed_at_work = False
        self._logged: dict[Path, int] = {}

    def start(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        self._logged = {file: file.stat().st_size for file in self._logs.glob("*.log")}
        with (self._logs / "daemon.log").open("ab") as log:
            self._daemon = subprocess.Popen(
                [self._program, "-f"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._killed_at_work = False
        self._await(lambda: self._ask(f"start_server -uid {os.getuid()}") is not None)
        # A server that cannot open the GPU ends within moments, and a client would then go on without MPS.
        self._await(lambda: bool(_pids(self._ask("get_server_list"))))
        time.sleep(_SETTLING_S)
        self._servers = _pids(self._ask("get_server_list"))
        if not self._servers:
            raise self._failure()

    def has_faulted(self) -> bool:
        """Whether the server has gone, has stopped answering or reports a fault, or a client could not be stopped."""
        listed = self._ask("get_server_list")
        if listed is None or self._servers - _pids(listed) or self._killed_at_work:
            return True
        # Driver 535 does not know this order. Its server ends after a fault.
        return any("FAULT" in (self._ask(f"get_server_status {server}") or "") for server in self._servers)

    def end_clients(self, among: Collection[int] | None) -> None:
        """Stop the clients' GPU work before they are killed: one that dies with work in flight can corrupt others."""
        for server in self._servers:
            listed = self._ask(f"get_client_list {server}")
            self._killed_at_work |= listed is None or any(letter.isalpha() for letter in listed)
            for client in _pids(listed) if among is None else _pids(listed).intersection(among):
                answer = self._ask(f"terminate_client {server} {client}")
                self._killed_at_work |= (answer or "").split() != ["0"] and is_alive(client)
                # Give up on a server that does not answer, or each further call would time out too.
                if answer is None:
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

    def _await(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ANSWER_S
        while not is_done():
            has_ended = not self._daemon or self._daemon.poll() is not None or _SERVER_ENDED in self._said()
            if has_ended or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.05)

    def _said(self) -> str:
        """What the daemon and the server have logged since this start."""
        said = (file.read_bytes()[self._logged.get(file, 0) :] for file in sorted(self._logs.glob("*.log")))
        return b"".join(said).decode(errors="replace")

    def _failure(self) -> FallowError:
        causes = [line for line in self._said().splitlines() if re.search("(?i)fail|error|exited|not ", line)]
        said = " ".join(line.rpartition("] ")[2] for line in causes[-3:])
        return FallowError(f"the MPS server did not start. Try without --mps. {said} Its logs are in {self._logs}.")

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
    """The ids in an answer. An error such as "Server 5 not found" has none."""
    words = (listing or "").split()
    return set(map(int, words)) if all(map(str.isdecimal, words)) else set()
