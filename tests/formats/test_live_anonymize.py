"""A real Slurm with a marker in every name that it takes, collected with and without `--anonymize`."""

import os
import re
import time
from datetime import UTC, datetime

import pytest
from helpers.anonymity import MARKER, contents, figures, page_text
from helpers.other_users import mode, umask
from helpers.slurm_cluster import running_slurm
from helpers.support import jobstats, run, run_json

import fallow
from fallow.ingest.live import ask_slurm
from fallow.model.options import Filter

SETTINGS = """Licenses=zqxlab:4
AccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:v100,gres/shard,license/zqxlab,gres/zqxdisk
GresTypes=gpu,shard,zqxdisk
PriorityWeightTRES=CPU=10,License/zqxlab=20,GRES/gpu:a100=30
PrioritySiteFactorParameters=zqxfactor
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,bf_continue,bf_min_prio_reserve=5,zqx=/zqx
PreemptType=preempt/qos
PreemptMode=REQUEUE
DefMemPerGPU=2000
MailDomain=zqx.invalid
NodeName=zqxnode[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17011-17012] CPUs=4 RealMemory=4000 \
Features=zqxfast Gres=gpu:zqx_h100:2,zqxdisk:zqxssd:5 State=DOWN Reason=zqxreason
PartitionName=zqxpart Nodes=g1,zqxnode[1-2] AllowGroups=slurm DenyAccounts=zqxother Alternate=cpu DefCpuPerGPU=3 \
OverSubscribe=FORCE:2 TRESBillingWeights="CPU=1,License/zqxlab=7,GRES/zqxdisk=2,GRES/gpu=20"
"""
ACCOUNTING = (
    "add account zqxdept Description=zqx Organization=zqx",
    "add account zqxteam,zqxother parent=zqxdept",
    "add qos zqxlow",
    "add qos zqxqos Priority=5 Preempt=zqxlow MinTRESPerJob=gres/gpu=1 GrpTRES=license/zqxlab=3 Flags=DenyOnLimit",
    "add user slurm account=zqxteam qos=normal,zqxqos",
    "add user zqxuser account=zqxteam partition=zqxpart",
    "add cluster zqxcluster",
)


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collected")
    with running_slurm(SETTINGS) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{slurm.clients()}:{os.environ['PATH']}")
        for command in ACCOUNTING:
            slurm("sacctmgr", "-i", *command.split())
        slurm("scontrol", "update", "NodeName=g1", "AvailableFeatures=zqxfast", "ActiveFeatures=zqxfast", "Comment=zqx")
        held = "ReservationName=zqxheld StartTime=now Duration=60 Nodes=c1 Accounts=zqxteam Licenses=zqxlab:1"
        slurm("scontrol", "create", "reservation", *held.split())
        own = "-A zqxteam -p zqxpart -q zqxqos -L zqxlab:1 -C zqxfast --gres=gpu:a100:1 --comment=zqx --wckey=zqx -t5"
        names = ("zqx1", "zqx2", "zqx|\nzqx\x1fzqx", b"zqx\xe9")
        done = [slurm.submit(name, *own.split(), script="srun -J zqxstep sleep 2") for name in names]
        done.append(slurm.submit("zqx", "-Azqxteam", "-pcpu", "--reservation=zqxheld"))
        done.append(slurm.submit("zqx", "--hold", *own.split()))
        slurm("scontrol", "update", f"JobId={done[-1]}", f"AdminComment=zqx {jobstats([40], 900)}")
        slurm("scontrol", "release", done[-1])
        for job in done:
            slurm.wait_for(job, ["COMPLETED"])
        slurm("scancel", slurm.submit("zqx", "--hold", "--array=1-4", "-pcpu,gpu"))
        slurm.submit("zqx", "--hold", "--array=1-9:2%2", "-Azqxteam")
        slurm("scontrol", "update", "NodeName=g2", "State=DOWN", "Reason=zqx|fan")
        deadline = time.monotonic() + 90
        while b"zqx|fan" not in slurm("sacctmgr", "-P", "show", "event"):
            assert time.monotonic() < deadline
            time.sleep(0.3)
        with umask(0):
            printed = run("collect", "--anonymize", "--out", folder / "command").output
            # Slurm's database may still be taking in jobs, so both are made of one answer.
            answer = ask_slurm(Filter(), now=datetime.now(UTC))
            patch.setattr("fallow.api.collect.ask_slurm", lambda *_, **__: answer)
            for name in ("plain", "hidden"):
                fallow.collect_history(folder / name, anonymize=name == "hidden")
    return folder, printed


def test_an_anonymised_collection_holds_no_name_path_or_host(collected):
    folder, printed = collected
    plain = contents(folder / "plain")
    assert plain.count(MARKER) > 60
    for text in (contents(folder / "hidden"), contents(folder / "command") + printed):
        own = r"zqx|\b(?:slurm|lab|chem|ml|g1|g2|c1|localhost|Linux)\b|127\.0|/tmp|/usr|\b64030\b| by "
        assert re.findall(own, text.replace(str(folder), "").replace("ZQX", MARKER)) == []
    assert mode(folder / "plain") == mode(folder / "command") == 0o660


def test_the_settings_that_decide_what_is_safe_survive(collected):
    plain, hidden = (contents(collected[0] / name) for name in ("plain", "hidden"))
    keys = (
        r"(?:Priority|Preempt|Scheduler|Select|Def[CM]|MaxMem|JobDefaults|AccountingStorage(?:Enforce|TRES)|GresTypes"
    )
    keys += r"|SLURM_VERSION|OverSubscribe|Exclusive|QoS)\w*"
    before, after = (sorted(re.findall(rf"(?<!\S)({keys})(?:=| += ?)(\S*)", text)) for text in (plain, hidden))
    assert [key for key, _ in before] == [key for key, _ in after]
    assert all(pair in after for pair in before if MARKER not in pair[1])
    assert "PriorityWeightTRES = CPU=10,License/license001=20,GRES/gpu:a100=30" in hidden
    assert "bf_continue,bf_min_prio_reserve=5,name" in hidden and "JobDefaults=DefCpuPerGPU=3" in hidden
    assert re.search(r"(?m)^Name\|Priority.*", plain)[0] in hidden
    assert re.search(r"(?m)^qos\d+\|5\|[^|]*\|qos\d+\|.*DenyOnLimit.*license/license001=3.*gres/gpu=1", hidden)


@pytest.mark.parametrize("command", ["jobs", "report", "recommend", "price"])
def test_it_gives_the_same_figures(collected, command, tmp_path):
    found = []
    for name in ("plain", "hidden"):
        out = ("--out", tmp_path / name) * (command != "jobs")
        found.append(figures(run_json(command, collected[0] / name, *out)))
    assert found[0] == found[1] and len(found[0]) > 20
    assert command != "jobs" or (".gpu_busy_pct", "40") in found[1]


@pytest.mark.parametrize("command", ["report", "price"])
def test_pages_of_the_plain_collection_can_be_anonymised_too(collected, command, tmp_path):
    result = run(command, collected[0] / "plain", "--anonymize", "--out", tmp_path / "page", "--format", "json")
    assert MARKER not in (result.output + page_text(tmp_path / "page")).lower()
