"""What the monitor costs on a node of 8 stand-in GPUs, whose driver calls take next to no time.

usage: python bench/monitor.py [SECONDS]     It samples for one period between writes, 900 s, unless told otherwise.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import polars as pl
from costs import children_of, cpu_s, peak_mib
from helpers.standin.gpus import Gpus, recording
from helpers.standin.segments import segment_of_recording
from helpers.standin.steps import Step
from run import verdict

from fallow.analysis.samples.digest import digest
from fallow.formats.samples.takes import Take
from fallow.monitor.options import MonitorOptions
from fallow.monitor.sampling.supervisor import python_command
from fallow.store.folder import locked_store
from fallow.store.measurements import add_digest

GPUS, TASKS_PER_JOB, OTHER_PROCESSES, SCRAPE_S = 8, 4, 300, 30
FLUSH_S = MonitorOptions().flush_s
# The unit's priority, which needs root.
NICE = ["nice", "-n", "-10"] if os.geteuid() == 0 else []


def sampler_of(pid):
    return next(child for child in children_of(pid) if b"sampler" in Path(f"/proc/{child}/cmdline").read_bytes())


def start_bare_loop(folder):
    subprocess.run(["cc", "-O2", "-o", folder / "bare", Path(__file__).with_name("bare_ticks.c")], check=True)
    with (folder / "bare.txt").open("w") as times:
        return subprocess.Popen([*NICE, folder / "bare"], stdout=times)


def sample(folder, seconds):
    """CPU shares and peak memory of the two processes. The store is out of reach, so the samples stay in the spool."""
    part = len(recording()) // GPUS
    gpus = Gpus(folder / "gpus", *(range(nth * part, (nth + 1) * part) for nth in range(GPUS)))
    with ExitStack() as cleanup:
        cleanup.callback(Step(folder, "not a job", tasks=OTHER_PROCESSES).end)
        for nth in range(GPUS):
            step = Step(folder, 100 + nth, tasks=TASKS_PER_JOB, SLURM_JOB_GPUS=str(nth))
            cleanup.callback(step.end)
            gpus[nth].run(step.pids[0])
        options = ["--store", folder / "absent/store", "--spool", folder / "spool", "--hooks", folder / "hooks"]
        command = [*NICE, *python_command("fallow", "monitor", *options, "--node=bench", "--flush=1h", "--listen=0")]
        daemon = subprocess.Popen(command, env=gpus.environment, stderr=subprocess.PIPE, text=True)
        cleanup.callback(daemon.communicate)
        cleanup.callback(daemon.terminate)
        url = next(found[0] for line in daemon.stderr if (found := re.search(r"http://\S+", line)))
        cleanup.callback(cleanup.enter_context(start_bare_loop(folder)).terminate)
        time.sleep(8)
        pids = {"sampler": sampler_of(daemon.pid), "supervisor": daemon.pid}
        before, began = {name: cpu_s(pid) for name, pid in pids.items()}, time.monotonic()
        for _ in range(max(1, round(seconds / SCRAPE_S))):
            # A new process every two seconds gives each look at the node something to do.
            for _ in range(SCRAPE_S // 2):
                subprocess.run(["sleep", "2"])
            urllib.request.urlopen(url).read()
        lasted = time.monotonic() - began
        shares = {name: 100 * (cpu_s(pid) - before[name]) / lasted for name, pid in pids.items()}
        return shares, {name: peak_mib(pid) for name, pid in pids.items()}


def write(folder, segment):
    """CPU seconds and peak MiB of one writer, at noon: its day's files already hold half a day."""
    store = folder / "store"
    with locked_store(store):
        found = digest(segment)
        for nth in range(round(12 * 3600 / FLUSH_S)):
            add_digest(store, "bench", "monitor", f"earlier{nth}", found)
    command = python_command("fallow.ingest.writer", folder / "spool", store, "bench", "{}")
    # A fresh parent, because a child's peak memory starts at its parent's.
    meter = (
        "import os, sys; _, status, use = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0); "
        "print(status, use.ru_utime + use.ru_stime, use.ru_maxrss)"
    )
    environment = os.environ | {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    status, used_s, peak_kib = subprocess.check_output([sys.executable, "-c", meter, *command], env=environment).split()
    assert status == b"0"
    return float(used_s), int(peak_kib) / 1024


def punctuality(times):
    """Ticks within 5 ms of the grid, ticks due, and the worst lateness. A skipped tick is not punctual."""
    offsets = (times - times[0] + 50) % 100
    late = offsets - offsets.quantile(0.01, "lower")
    return int((late.abs() <= 5).sum()), round((times[-1] - times[0]) / 100) + 1, late.abs().max()


def stored_bytes(folder):
    """For each sample of the recording, shared out among the GPUs with every metric at every tick."""
    found = digest(segment_of_recording(GPUS))
    add_digest(folder / "sizes", "bench", "monitor", "0a1b2c3d", found)
    assert found.samples.height == len(recording()) // GPUS * GPUS
    return sum(path.stat().st_size for path in folder.glob("sizes/nodes/*/samples/*/*")) / found.samples.height


def main(seconds=FLUSH_S):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shares, sizes = sample(folder, float(seconds))
        (segment,) = Take(max(folder.glob("spool/*.spool"), key=lambda p: p.stat().st_size).read_bytes(), 0, "spool")
        assert segment.holdings.height == GPUS
        writer_s, writer_mib = write(folder, segment)
        shares["writer"] = 100 * writer_s / FLUSH_S
        punctual, due, worst_ms = punctuality(segment.samples.filter(gpu_uuid=segment.devices[0].uuid)["time"])
        bare = punctuality(pl.read_csv(folder / "bare.txt", has_header=False).to_series())
        size = stored_bytes(folder)
    total = sum(shares.values())
    results = {
        f"CPU: {total:.3f}% of a core ({', '.join(f'{n} {s:.3f}' for n, s in shares.items())}); under 0.3": total < 0.3,
        f"Sampler: {sizes['sampler']:.0f} MiB, and its supervisor {sizes['supervisor']:.0f}; under 50": max(
            sizes.values()
        )
        < 50,
        f"Writer: {writer_mib:.0f} MiB and {writer_s:.2f} s; under 300 MiB": writer_mib < 300,
        f"Ticks within 5 ms: {punctual:,} of {due:,}, the latest by {worst_ms} ms; 99.9%": punctual >= 0.999 * due,
        f"Stored: {size:.2f} bytes a GPU-sample; at most 8": size <= 8,
    }
    for text, met in results.items():
        print(f"{text}: {verdict(met)}")
    print("A bare C loop beside it: {:,} of {:,}, the latest by {} ms".format(*bare))
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
