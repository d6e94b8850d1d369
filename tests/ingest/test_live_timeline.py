"""A real Slurm on a fast clock gains a node, drains one, has maintenance and preempts. sreport checks the hours."""

import os
import shutil
import time
from datetime import UTC, datetime

import pytest
from helpers.slurm_cluster import RELEASES, running_slurm
from helpers.support import FULL, HOUR

import fallow
from fallow.slurm.sacct import slurm_time

SPEED = 120
SETTINGS = """PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SlurmdTimeout=0
PartitionName=spare Nodes=g1 PriorityTier=0
"""


def clock(slurm):
    return int(slurm("date", "+%s"))


def wait_until(slurm, moment):
    while (left := moment - clock(slurm)) > 0:
        time.sleep(left / SPEED)


def add_node(slurm):
    (spool := slurm.folder / "spool/a2").mkdir()
    shutil.chown(spool, "slurm")
    gres = slurm.folder / "etc/gres.conf"
    gres.write_text(gres.read_text().replace("a[1-1]", "a[1-2]"))
    line = "NodeName=a2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17102 CPUs=32 RealMemory=256000 Gres=gpu:a100:4"
    slurm.restart(
        lambda conf: conf.replace("PartitionName=a100 Nodes=a[1-1]", f"{line}\nPartitionName=a100 Nodes=a[1-2]")
    )


def live_through(slurm):
    """Returns the whole hours in which it all happens."""
    # The log must begin before the first of those hours.
    slurm.wait_for(slurm.submit("first", "-p", "cpu"), ["COMPLETED"])
    begin = clock(slurm) // HOUR * HOUR + HOUR
    wait_until(slurm, begin)
    add_node(slurm)
    victims = [
        slurm.submit("spare", "-p", "spare", "-A", "chem", "--gres=gpu:2", "-c4", script="exec sleep 99999")
        for _ in range(2)
    ]
    new = slurm.submit("new", "-p", "a100", "-w", "a2", "-A", "chem", "--gres=gpu:3", "-c6", script="exec sleep 900")
    slurm("scontrol", "update", "NodeName=a1", "State=DRAIN", "Reason=fan")
    slurm(
        "scontrol", "create", "reservation", "StartTime=now", "Duration=20", "Nodes=g2,c1", "Flags=MAINT", "Users=root"
    )
    for victim in victims:
        slurm.wait_for(victim, ["RUNNING"])
    wait_until(slurm, clock(slurm) + 600)
    owner = slurm.submit("owner", "-p", "gpu", "-w", "g1", "-A", "ml", "--gres=gpu:4", "-c8", script="exec sleep 600")
    for job, state in (*((victim, "PREEMPTED") for victim in victims), (owner, "COMPLETED"), (new, "COMPLETED")):
        slurm.wait_for(job, [state])
    slurm("scontrol", "update", "NodeName=a1", "State=RESUME")
    end = (clock(slurm) + 120) // HOUR * HOUR + HOUR
    wait_until(slurm, end + 60)
    return [datetime.fromtimestamp(moment, UTC) for moment in (begin, end)]


@pytest.mark.parametrize("release", RELEASES if FULL else [None])
@pytest.mark.full
def test_hours_by_account_and_down_time_equal_sreports(release, tmp_path, monkeypatch):
    with running_slurm(SETTINGS, speed=SPEED, a100_nodes=1, release=release) as slurm:
        since, until = live_through(slurm)
        slurm("sacctmgr", "-i", "rollup", slurm_time(since), slurm_time(until))

        def sreport(kind, tres, columns):
            period = f"Start={slurm_time(since)}", f"End={slurm_time(until)}"
            lines = slurm("sreport", "-nP", "-t", "seconds", "-T", tres, "cluster", kind, *period, f"format={columns}")
            return [line.split("|") for line in lines.decode().splitlines()]

        theirs = {
            resource: (
                [int(cell) / HOUR for cell in sreport("utilization", tres, "Allocated,Down,PlannedDown,Reported")[0]],
                {
                    name: int(used) / HOUR
                    for name, user, used in sreport("AccountUtilizationByUser", tres, "Accounts,Login,Used")
                    if name in ("chem", "ml") and not user
                },
            )
            for resource, tres in (("cpus", "cpu"), ("gpus", "gres/gpu"))
        }
        monkeypatch.setenv("PATH", f"{slurm.clients()}:{os.environ['PATH']}")
        now = datetime.fromtimestamp(clock(slurm), UTC)
        sources = [
            fallow.collect_history(tmp_path / f"{hidden}.zip", anonymize=hidden, now=now).path
            for hidden in (False, True)
        ]
    where = fallow.Filter(since, until)
    rows = fallow.summarise_usage(sources[0], by="account", where=where).rows
    for resource, ((held, down, planned, reported), accounts) in theirs.items():
        study, anonymous = (fallow.study_cluster(source, where=where, resource=resource) for source in sources)
        use = study.use
        assert down and (use.used_hours, use.down_hours, use.capacity_hours) == pytest.approx(
            (held, down, reported), rel=0.01
        )
        assert len(accounts) == 2 and dict(study.by_account["name", "hours"].rows()) == pytest.approx(
            accounts, rel=0.01
        )
        assert dict(rows["name", f"{resource[:3]}_hours"].rows()) == pytest.approx(accounts, rel=0.01)
        # Slurm records only a reservation's CPUs, so it has no figure for GPUs.
        assert use.maintenance_hours == pytest.approx(planned if resource == "cpus" else 2 / 3, rel=0.01)
        assert use.mean_capacity < use.capacity and study.preemptible.preempted_runs == 2
        assert anonymous.use.timeline.equals(use.timeline)
