"""Runs an import, the writer or expiry, and kills itself at the Nth line of the code that writes.

usage: victim.py WORK FOLDER N. With N = 0 it lives, and prints how many such lines there were.
"""

import os
import signal
import sys
from pathlib import Path

from helpers.workloads import WORK

WRITING = (
    "system/files.py",
    "ingest/writer.py",
    *(f"store/{name}.py" for name in ("folder", "history", "measurements", "expiry", "site", "tickets")),
)


def main(name, folder, last):
    seen = 0

    def on_line(frame, event, _):
        nonlocal seen
        seen += event == "line"
        if seen == last > 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_call(frame, *_):
        code = frame.f_code
        return on_line if code.co_filename.endswith(WRITING) and not code.co_name.startswith("<") else None

    sys.settrace(on_call)
    WORK[name].run(folder)
    sys.settrace(None)
    print(seen)


main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
