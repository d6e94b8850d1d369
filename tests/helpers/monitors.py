"""Running Fallow's processes for real."""

import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from fallow import query_store

FALLOW = [sys.executable, "-m", "fallow"]
JOB = [sys.executable, str(Path(__file__).parent / "standin/job.py")]


def until(condition, seconds=60):
    """The condition's first true result. The limit only ends a test that would never finish."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


class Monitor:
    """A daemon with its spool and log under `folder`. It writes to the store when it stops, unless told to flush."""

    def __init__(self, folder, environment, *options, store=None, node="g1"):
        self.store, self.spool, self._log = store or folder / "store", folder / f"spool-{node}", folder / f"{node}.log"
        places = ["--store", self.store, "--spool", self.spool, "--hooks", folder / "hooks", "--node", node]
        self.command = [*FALLOW, "monitor", *map(str, (*places, "--listen=0", *options))]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self.command, env=environment, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def logs(self, pattern):
        return until(lambda: re.search(pattern, self.log))

    @property
    def address(self):
        return self.logs(r"http://(\S+)/metrics")[1]

    def metrics(self):
        with urllib.request.urlopen(f"http://{self.address}/metrics") as reply:
            return reply.read().decode()

    def shows(self, pattern, present=True):
        until(lambda: bool(re.search(pattern, self.metrics())) == present)

    def samples_for(self, seconds):
        self.shows(r"(?m)^fallow_gpu_memory_used_bytes\{")
        time.sleep(seconds)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def sql(self, query):
        return query_store(query, store=self.store)


@contextmanager
def monitoring(*arguments, **options):
    monitor = Monitor(*arguments, **options)
    try:
        yield monitor
    finally:
        if monitor.process.poll() is None:
            assert monitor.stop() == 0, monitor.log
        assert "Traceback" not in monitor.log
