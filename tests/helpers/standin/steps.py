"""Processes that look like Slurm's job steps, for tests that need no controller."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path


class Step:
    """A slurmstepd with `tasks` sleeping children, whose environment has `variables`."""

    def __init__(self, folder, job, name="batch", tasks=1, **variables):
        program = Path(folder) / "slurmstepd"
        if not program.exists():
            program.symlink_to(shutil.which("sh"))
        self.process = subprocess.Popen(
            [f"slurmstepd: [{job}.{name}]", "-c", "sleep 7200 & echo $!; " * tasks + "wait"],
            executable=program,
            env={"PATH": os.environ["PATH"], "SLURM_JOB_ID": str(job), **variables},
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.pids = [int(self.process.stdout.readline()) for _ in range(tasks)]
        while any(Path(f"/proc/{pid}/comm").read_text() != "sleep\n" for pid in self.pids):
            time.sleep(0.005)

    def end(self):
        if self.process.returncode is None:
            for pid in self.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.communicate()
