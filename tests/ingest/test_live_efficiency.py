"""CPU and memory efficiency on real Slurm, against seff's definitions applied to sacct's own figures."""

import json
import re

import pytest
from helpers.slurm_cluster import RELEASES, running_slurm
from helpers.support import FULL

WORK = "import sys, time; held = b'x' * (int(sys.argv[1]) << 20); end = time.time() + 6\nwhile time.time() < end: pass"


def seconds(text):
    return sum(float(part) * 60**nth for nth, part in enumerate(reversed(text.split(":"))))


@pytest.mark.parametrize("release", RELEASES if FULL else RELEASES[:1])
def test_fallow_job_says_what_seff_does(release):
    with running_slurm("JobAcctGatherFrequency=task=1", release=release) as slurm:
        command = slurm.fallow()
        (slurm.folder / "work.py").write_text(WORK)
        work = f"{command.removesuffix('-m fallow')}{slurm.folder}/work.py"
        ids = {
            "alone": slurm.submit("alone", "-pcpu", "-c16", "--mem=2G", script=f"{work} 200"),
            "steps": slurm.submit(
                "steps", "-N2", "-n2", "--mem-per-cpu=1G", script=f"srun sh -c '{work} $((100 + 200 * SLURM_PROCID))'"
            ),
            "no srun": slurm.submit("no srun", "-N2", "-n2", "--mem=1G", script=f"{work} 50"),
        }
        found = {}
        for name, number in ids.items():
            slurm.wait_for(number, ["COMPLETED"])
            fields = "-oElapsedRaw,AllocTRES,TotalCPU,TRESUsageInTot"
            (elapsed, tres, *_), *steps = (
                line.split("|")
                for line in slurm("sacct", "-nP", "--noconvert", fields, "-j", number).decode().splitlines()
            )
            cpus, mib = (int(re.search(rf"\b{kind}=(\d+)", tres)[1]) for kind in ("cpu", "mem"))
            cpu_s = int(sum(seconds(step[2]) for step in steps) + 0.5)
            used = max(int(re.search(r"\bmem=(\d+)", step[3])[1]) for step in steps)
            found[name] = study = json.loads(slurm("sh", "-c", f"{command} job {number} --format=json"))
            assert cpu_s > 0 and used > 50 << 20
            assert study["job"]["cpu_efficiency_pct"] == pytest.approx(100 * cpu_s / cpus / int(elapsed), abs=0.006)
            assert study["job"]["memory_efficiency_pct"] == pytest.approx(100 * used / (mib << 20), abs=0.006)
    rules = {name: [finding["rule"] for finding in study["findings"]] for name, study in found.items()}
    assert "idle_cores" in rules["alone"] and "idle_nodes" in rules["no srun"] and "idle_nodes" not in rules["steps"]
    assert found["steps"]["job"]["largest_task_pct"] == pytest.approx(148, abs=5)
