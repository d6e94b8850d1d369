"""The files of `fallow whatif` on a real Slurm: they do what was replayed, and their undo restores it."""

import re
from datetime import UTC, datetime, timedelta

from helpers import changed_site

import fallow


def state(slurm):
    listings = (
        ("scontrol", "-o", "show", "partitions"),
        ("sacctmgr", "-nP", "show", "qos", "normal", "format=Preempt,MaxTRESPA"),
        ("sacctmgr", "-nP", "show", "assoc", "format=Account,User,DefaultQOS"),
    )
    preemption = re.findall(r"Preempt(?:Mode|Type) .*", slurm("scontrol", "show", "config").decode())
    return [*(slurm(*command).decode() for command in listings), preemption]


def test_slurm_takes_the_files_and_their_undo(tmp_path):
    with changed_site.site("24.11", speed="") as slurm:
        slurm.wait_for(slurm.submit("first", "-Abio", "--gres=gpu:1", "-t5", script="sleep 1"), ["COMPLETED"])
        fallow.collect_history(tmp_path / "before.zip", since=datetime.now(UTC) - timedelta(hours=1))
        named = {key: value for own in changed_site.proposals(tmp_path) for key, value in vars(own).items() if value}
        together = fallow.Proposal(**named | {"max_time_s": 7200})
        result = fallow.try_changes(tmp_path / "before.zip", proposals=[together])
        fallow.write_whatif(result, tmp_path / "out")
        folder, before = tmp_path / "out" / result.scenarios[0].folder, state(slurm)

        slurm.follow(folder)
        partitions = slurm("sinfo", "-ho", "%R %N %l").decode().splitlines()
        assert sorted(partitions) == ["a100 a[1-5] 2:00:00", "a100-short a6 15:00"]
        assert state(slurm)[1] == "preemptible|gres/gpu=8\n"
        whole = "-pa100-short", "--gres=gpu:4", "-t5"
        victim = slurm.submit("victim", "-Abio", *whole, script="sleep 200")
        slurm.wait_for(victim, ["RUNNING"])
        slurm.wait_for(slurm.submit("other", "-Aml", *whole), ["COMPLETED"])
        assert slurm("sacct", "-DXnP", "-oState,QOS", "-j", victim).decode().split()[0] == "PREEMPTED|preemptible"
        slurm("scancel", victim)

        slurm.follow(folder, undo=True)
        assert state(slurm) == before
