"""Starting the process that moves the spool to the store. The monitor itself never touches the shared file system."""

import logging
import os
import subprocess
import time
from contextlib import suppress

_LONGEST_RUN_S = 1800
_log = logging.getLogger("fallow.monitor")


class WriterLauncher:
    """Runs one writer at a time, and never waits for it."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._delivered = -1
        self.last_success: float | None = None

    def tend(self, closed_count: int) -> None:
        """Starts a writer if a segment has closed since the last one started."""
        if self._process:
            if self._process.poll() is None:
                if time.monotonic() - self._started > _LONGEST_RUN_S:
                    _log.warning("The writer is stuck, and is being ended. Does the store's file system hang?")
                    self._process.kill()
                    self._started = time.monotonic()
                return
            self.last_success = self.last_success if self._process.returncode else time.time()
            self._process = None
        if closed_count != self._delivered:
            self._delivered, self._started = closed_count, time.monotonic()
            environment = os.environ | {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            try:
                self._process = subprocess.Popen(
                    self._command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
                )
            except OSError as error:
                _log.warning("Cannot start the writer: %s.", error.strerror)

    def finish(self, closed_count: int, wait_s: float) -> None:
        """Deliver one last time. What is not delivered stays in the spool for the next start."""
        deadline = time.monotonic() + wait_s
        for _ in range(2):
            self.tend(closed_count)
            if self._process:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(max(0, deadline - time.monotonic()))
        if self._process and self._process.poll() is None:
            self._process.kill()
            _log.warning("The store did not answer in time. The last samples stay in the spool.")
