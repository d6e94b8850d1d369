"""A process that ends a sweep's commands if the sweep itself is killed. It acts when its standard input closes."""

import signal
import sys
import time

from fallow.probes.processes import Proc, signal_all

# Every process of a sweep has this variable: the sweep's token, a dot, and the number of the attempt.
MARK = b"FALLOW_PACK_RUN"
GRACE_S = 10


def _marked(proc: Proc, token: bytes) -> set[int]:
    return proc.marked(MARK, lambda value: value.startswith(token + b"."))


def main(token: str) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    proc = Proc()
    for number, wait_s in ((signal.SIGTERM, GRACE_S), (signal.SIGKILL, 1)):
        signal_all(left := _marked(proc, token.encode()), number)
        deadline = time.monotonic() + wait_s
        while left and time.monotonic() < deadline:
            time.sleep(0.05)
            left = _marked(proc, token.encode())
        if not left:
            return


if __name__ == "__main__":
    main(sys.argv[1])
