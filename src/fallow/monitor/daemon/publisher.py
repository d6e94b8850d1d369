"""Handing the node's state to the process that writes it into the store."""

import logging
import socket
import subprocess
from contextlib import suppress

import msgspec

from fallow.model.samples.node_state import NodeState

_log = logging.getLogger("fallow.monitor")


class Publisher:
    """Keeps the state writer running, and never waits for it. While it is stuck, states are dropped."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._writer: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def publish(self, state: NodeState) -> None:
        if self._writer and self._writer[0].poll() is not None:
            self.close()
        try:
            self._writer = self._writer or self._start()
            with suppress(BlockingIOError):
                self._writer[1].send(msgspec.json.encode(state) + b"\n", socket.MSG_DONTWAIT)
        except OSError as error:
            _log.warning("The node's state cannot be published: %s.", error.strerror)

    def close(self) -> None:
        """End the writer, waiting only briefly: a process stuck in the file system can outlive even a kill."""
        if self._writer:
            (process, channel), self._writer = self._writer, None
            channel.close()
            for wait_s in (1, 0.2):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(wait_s)
                process.kill()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        # Unlike a pipe, this takes a message whole or not at all.
        channel, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with other_end:
            try:
                return subprocess.Popen(self._command, stdin=other_end.fileno(), start_new_session=True), channel
            except OSError:
                channel.close()
                raise
