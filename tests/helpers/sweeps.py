"""Running `fallow pack` for real, on stand-in GPUs."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from fallow.probes.processes import Proc
from helpers.monitors import FALLOW, until
from helpers.standin.gpus import HERE, HOPPER, SUMS, Gpus


def work(name, **options):
    words = [sys.executable, "-S", str(HERE / "work.py"), name, *(f"{key}={value}" for key, value in options.items())]
    return shlex.join(words)


class Sweep:
    def __init__(self, folder, gpus=1, features=HOPPER):
        self.folder, self.file, self.processes = folder, folder / "sweep.txt", []
        self.gpus = Gpus(folder / "card", *["empty"] * gpus, features=features | SUMS)
        own = {name: value for name, value in self.gpus.environment.items() if not name.startswith(("SLURM", "CUDA"))}
        self.environment = own | {"PATH": f"{HERE / 'bin'}:{os.environ['PATH']}", "SWEEP": str(folder)}

    def write(self, *lines):
        self.file.write_text("".join(f"{line}\n" for line in lines))

    def start(self, *options, first=("--settle=500ms",), **variables):
        self.processes.append(
            subprocess.Popen(
                # Under nohup, pack would rightly go on ignoring a hang-up.
                ["env", "--default-signal=HUP", *FALLOW, "pack", *first, "sweep.txt", *options],
                cwd=self.folder,
                env=self.environment | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return self.processes[-1]

    def finish(self, process, status=0):
        self.output, self.errors = process.communicate(timeout=120)
        assert process.returncode == status, self.errors + self.output
        assert not self.survivors()
        return json.loads(self.output) if self.output.startswith("{") else self.output

    def run(self, *options, status=0, **more):
        return self.finish(self.start("--format=json", *options, **more), status)

    def events(self, kind):
        path = self.folder / "events"
        lines = path.read_text().splitlines() if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def names(self, kind):
        return [event["name"] for event in self.events(kind)]

    def wait_for(self, *names):
        until(lambda: set(names) <= set(self.names("start")))

    def journal(self):
        return [
            json.loads(line) for line in (self.folder / "sweep.txt.pack/journal.jsonl").read_text().splitlines()[1:]
        ]

    def mps_log(self):
        return "".join(path.read_text() for path in Path(self.folder).glob("sweep.txt.pack/mps/*/control.log"))

    def survivors(self):
        proc = Proc()
        return [pid for pid in proc.pids() if (proc.environment(pid) or {}).get(b"SWEEP") == bytes(self.folder)]

    def close(self):
        for process in self.processes:
            process.terminate()
            process.communicate()
