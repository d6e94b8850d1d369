"""The process that writes a node's state into the store. It alone waits if the shared file system hangs."""

import logging
import os
import socket
import sys
from pathlib import Path

import msgspec

from fallow.model.samples.retention import Keeping
from fallow.store.states import write_state

_MOST_BYTES = 1 << 18
_log = logging.getLogger("fallow.writer")


def _newest(channel: socket.socket) -> bytes:
    """Waits for a state, and returns the newest of any that are queued. Empty once the monitor has exited."""
    content = channel.recv(_MOST_BYTES)
    try:
        while newer := channel.recv(_MOST_BYTES, socket.MSG_DONTWAIT):
            content = newer
    except BlockingIOError:
        pass
    return content


def main(store: str, node: str, keeping: str) -> None:
    """Standard input is a socket with one state in each message."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    readers = msgspec.json.decode(keeping, type=Keeping).readers
    # The modes are those of --readable-by, whatever the monitor's umask.
    os.umask(0)
    channel, failing = socket.socket(fileno=sys.stdin.fileno()), False
    while content := _newest(channel):
        try:
            write_state(Path(store), node, content, readers)
            failing = False
        except OSError as error:
            if not failing:
                _log.warning("The node's state cannot be published: %s", error)
            failing = True


if __name__ == "__main__":
    main(*sys.argv[1:])
