"""Whose GPU is whose, with real processes that look like Slurm's, and with /proc written out for cgroups."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from helpers.standin.steps import Step

from fallow import MonitorOptions, write_monitor_setup
from fallow.model.samples.devices import Device
from fallow.model.samples.records import NS, Client, Holder, Holding, HostUse
from fallow.monitor.attribution.census import NodeCensus
from fallow.monitor.attribution.holdings import Holdings
from fallow.monitor.attribution.hooks import Hooks
from fallow.monitor.attribution.jobs import JobTable
from fallow.monitor.attribution.processes import ProcessTable, user_name
from fallow.probes.cgroups import parse_job_cgroup
from fallow.probes.network import Network
from fallow.probes.processes import Proc
from fallow.slurm.gres import named_devices, parse_numbering

# The driver's order is not that of the device files.
DEVICES = [
    Device(f"GPU-{name}", index, minor=minor)
    for index, (name, minor) in enumerate(zip("abcd", (2, 3, 0, 1), strict=True))
]
SLUID = "sEKNKTV3WPV500"


class Node:
    def __init__(self, folder, gres="AutoDetect=nvml", proc=None):
        self.folder, self.steps, self.records, self.clients = folder, [], [], []
        (folder / "hooks").mkdir(exist_ok=True)
        write_monitor_setup(folder / "setup", folder / "store", MonitorOptions(hooks=folder / "hooks"))
        table = ProcessTable(Proc(proc) if proc else Proc())
        jobs = JobTable(table, Hooks(folder / "hooks"), "n1")
        self._census, self._holdings = NodeCensus(table, jobs, parse_numbering(gres, "n1"), folder / "sys"), Holdings()

    def step(self, job, *arguments, **variables):
        self.steps.append(Step(self.folder, job, *arguments, SLURMD_NODENAME="n1", **variables))
        return self.steps[-1]

    def hook(self, context, job, ago_s=0, **variables):
        environment = {"SLURM_SCRIPT_CONTEXT": f"{context}_slurmd", "SLURM_JOB_ID": str(job), **variables}
        subprocess.run([self.folder / "setup/fallow-hook"], env=environment, check=True)
        for note in (self.folder / "hooks").glob(f"{job}.*") if ago_s else ():
            os.utime(note, (time.time() - ago_s,) * 2)
        # File times move in ticks of the kernel's clock.
        time.sleep(0.02)

    def uses(self, gpu, pid):
        self.clients.append(Client(f"GPU-{gpu}", pid, 100))

    def look(self):
        """The open holdings, as text such as `a 31 prolog`."""
        self.records += self._holdings.apply(self._census.survey(DEVICES, self.clients))
        names = {key: h.job_id or h.job_id_raw or h.sluid or h.user for key, h in self._holdings.holders.items()}
        return sorted(f"{h.gpu_uuid[4:]} {names[h.holder]} {h.evidence}" for h in self._holdings.open.values())

    def closed(self):
        return [record for record in self.records if isinstance(record, Holding) and record.end_ns]

    def holders(self):
        return list({record.key: record for record in self.records if isinstance(record, Holder)}.values())


@pytest.fixture
def node(tmp_path):
    found = Node(tmp_path)
    yield found
    for step in found.steps:
        step.end()


def test_a_job_holds_gpus_that_it_never_touches(node):
    first = node.step(31, SLURM_JOB_GPUS="1,2", CUDA_VISIBLE_DEVICES="0,1")
    node.step(35, SLURM_JOB_GPUS="3", SLURM_ARRAY_JOB_ID="33", SLURM_ARRAY_TASK_ID="1")
    node.step(36)
    assert node.look() == ["b 31 environment", "c 31 environment", "d 33_1 environment"]
    first.end()
    assert node.look() == ["d 33_1 environment"]


def test_a_step_on_another_node_has_its_own_gpus_and_not_those_of_the_first_node(node):
    node.step(31, "0", SLURM_JOB_GPUS="0", SLURM_STEP_GPUS="3")
    assert node.look() == ["d 31 environment"]


def test_a_successor_takes_over_without_overlap(node):
    first = node.step(31, SLURM_JOB_GPUS="0")
    node.look()
    first.end()
    time.sleep(0.05)
    node.step(32, SLURM_JOB_GPUS="0")
    assert node.look() == ["a 32 environment"]
    assert node.closed()[0].end_ns == [r for r in node.records if isinstance(r, Holding)][-1].start_ns


def test_a_job_is_over_though_its_slurmstepd_lies_unreaped(node):
    step = node.step(31, SLURM_JOB_GPUS="0")
    node.look()
    os.kill(step.pids[0], signal.SIGKILL)
    os.waitid(os.P_PID, step.process.pid, os.WEXITED | os.WNOWAIT)
    assert node.look() == node.look() == []


def test_a_requeued_job_is_a_new_run(node):
    first = node.step(31, SLURM_JOB_GPUS="0")
    node.look()
    first.end()
    time.sleep(0.05)
    node.step(31, SLURM_JOB_GPUS="1", SLURM_RESTART_COUNT="1")
    assert node.look() == ["b 31 environment"]
    assert [holder.restart for holder in node.holders() if holder.job_id == "31"] == [0, 1]


def test_processes_show_what_no_list_does(node, tmp_path):
    unlisted, stray = node.step(31), node.step(32, SLURM_JOB_GPUS="1")
    (tmp_path / "nvidia-cuda-mps-server").symlink_to("/bin/sleep")
    with subprocess.Popen([tmp_path / "nvidia-cuda-mps-server", "60"]) as server:
        (
            node.uses("a", unlisted.pids[0]),
            node.uses("c", stray.pids[0]),
            node.uses("d", os.getpid()),
            node.uses("b", server.pid),
        )
        assert node.look() == [
            "a 31 process",
            "b 32 environment",
            "c 32 process",
            f"d {user_name(os.getuid())} process",
        ]
        server.kill()
    node.clients.clear()
    assert node.look() == ["a 31 process", "b 32 environment"]


def test_the_prolog_overrules_the_environment_and_times_a_job_that_no_look_sees(node):
    node.hook("prolog", 31, SLURM_JOB_GPUS="2", SLURM_JOB_USER="ann")
    assert node.look() == ["c 31 prolog"]
    step = node.step(31, "0", SLURM_STEP_GPUS="0")
    assert node.look() == ["c 31 prolog"]
    step.end()
    node.hook("prolog", 32, SLURM_JOB_GPUS="3", CUDA_VISIBLE_DEVICES="GPU-a")
    node.hook("epilog", 32)
    assert node.look() == ["c 31 prolog"]
    (brief,) = node.closed()
    assert brief.gpu_uuid == "GPU-a" and 0 < brief.end_ns - brief.start_ns < 5 * NS
    node.hook("epilog", 31)
    assert node.look() == [] and not list((node.folder / "hooks").iterdir())
    assert node.holders()[-2].user == "ann"


def test_a_job_that_starts_in_the_middle_of_a_look_is_known_by_its_prolog(node, monkeypatch):
    read_processes = ProcessTable.refresh

    def start_and_read(table):
        node.hook("prolog", 31, SLURM_JOB_GPUS="2")
        node.step(31, SLURM_JOB_GPUS="2")
        return read_processes(table)

    monkeypatch.setattr(ProcessTable, "refresh", start_and_read)
    assert node.look() == ["c 31 prolog"]


def test_what_a_job_leaves_on_a_gpu_is_work_outside_slurm(node):
    node.hook("prolog", 31, SLURM_JOB_GPUS="0")
    node.uses("a", node.step(31).pids[0])
    assert node.look() == ["a 31 prolog"]
    node.hook("epilog", 31)
    assert node.look() == [f"a {user_name(os.getuid())} process"]


def test_a_missed_epilog_does_not_hold_a_gpu_for_ever(node):
    node.hook("prolog", 31, SLURM_JOB_GPUS="0")
    step = node.step(31)
    assert node.look() == ["a 31 prolog"]
    step.end()
    assert node.look() == []


def test_a_job_keeps_its_gpus_past_the_end_time_that_its_prolog_was_told(node):
    # The hook that a site has installed may still pass the variable on.
    fields = f"SLURM_JOB_ID=31\nSLURM_JOB_GPUS=1\nSLURM_JOB_END_TIME={int(time.time()) - 3600}"
    (node.folder / "hooks/31.1.job").write_text(f"SLURM_SCRIPT_CONTEXT=prolog_slurmd\n{fields}\nend\n")
    assert node.look() == ["b 31 prolog"]
    step = node.step(31, "0", SLURM_STEP_GPUS="1")
    node.look()
    step.end()
    assert node.look() == node.look() == ["b 31 prolog"]
    node.hook("epilog", 31)
    assert node.look() == []


def test_a_job_with_the_whole_gpu_ends_a_sharing_job_whose_epilog_was_missed(node):
    node.hook("prolog", 31, ago_s=150, SLURM_JOB_GPUS="0")
    step = node.step(31, "0", SLURM_STEP_GPUS="0", SLURM_SHARDS_ON_NODE="2")
    node.look()
    step.end()
    node.hook("prolog", 32, SLURM_JOB_GPUS="0")
    sharer = node.step(32, SLURM_JOB_GPUS="0", SLURM_SHARDS_ON_NODE="2")
    assert node.look() == node.look() == ["a 31 prolog", "a 32 prolog"]
    sharer.end()
    node.hook("epilog", 32)
    node.hook("prolog", 33, SLURM_JOB_GPUS="0")
    node.step(33, SLURM_JOB_GPUS="0")
    node.look()
    assert node.look() == ["a 33 prolog"]


def test_a_later_prolog_for_its_gpu_ends_a_job_whose_epilog_was_missed(node):
    node.hook("prolog", 31, ago_s=150, SLURM_JOB_GPUS="0,1")
    node.hook("prolog", 32, SLURM_JOB_GPUS="2")
    assert len(node.look()) == 3
    node.hook("prolog", 33, SLURM_JOB_GPUS="1")
    assert node.look() == ["b 33 prolog", "c 32 prolog"]


def test_a_neighbours_prolog_does_not_end_a_job_that_is_still_being_launched(node):
    node.hook("prolog", 31, SLURM_JOB_GPUS="0")
    node.hook("prolog", 32, SLURM_JOB_GPUS="0")
    node.look()
    node.step(31, SLURM_JOB_GPUS="0")
    assert node.look() == ["a 31 prolog", "a 32 prolog"]


@pytest.mark.parametrize("sign", ["SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"])
def test_a_neighbours_prolog_does_not_end_a_sharing_job_between_its_steps(node, sign):
    node.hook("prolog", 31, ago_s=150, SLURM_JOB_GPUS="0")
    step = node.step(31, "0", SLURM_STEP_GPUS="0", **{sign: "2"})
    node.look()
    step.end()
    node.hook("prolog", 32, SLURM_JOB_GPUS="0")
    assert node.look() == ["a 31 prolog", "a 32 prolog"]


def test_the_batch_step_of_another_node_on_this_host_does_not_end_the_job_here(tmp_path):
    node = Node(tmp_path, proc=tmp_path / "proc")
    write_process(tmp_path / "proc", 50, 1, "slurmstepd", "", "slurmstepd: [31.batch]", uid=0)
    node.look()
    write_process(tmp_path / "proc", 51, 50, "sh", "")
    (tmp_path / "proc/51/environ").write_text("SLURM_JOB_ID=31\0SLURMD_NODENAME=n2\0")
    node.hook("prolog", 31, SLURM_JOB_GPUS="0")
    assert node.look() == node.look() == ["a 31 prolog"]


def test_an_extern_step_without_a_task_keeps_a_job_between_its_steps(tmp_path):
    node = Node(tmp_path, proc=tmp_path / "proc")
    node.hook("prolog", 31, SLURM_JOB_GPUS="0,1")
    write_process(tmp_path / "proc", 50, 1, "slurmstepd", "", "slurmstepd: [31.extern]", uid=0)
    write_process(tmp_path / "proc", 60, 1, "slurmstepd", "", "slurmstepd: [31.0]", uid=0)
    write_process(tmp_path / "proc", 61, 60, "python", "")
    node.look()
    shutil.rmtree(tmp_path / "proc/60"), shutil.rmtree(tmp_path / "proc/61")
    assert node.look() == node.look() == ["a 31 prolog", "b 31 prolog"]


def test_steps_in_one_cgroup_count_its_cpu_time_once(tmp_path):
    node = Node(tmp_path, proc=tmp_path / "proc")
    (folder := tmp_path / "sys/fs/cgroup/system.slice/slurmstepd.scope/job_31").mkdir(parents=True)
    (folder / "memory.stat").write_text("anon 0")
    for pid, cpu_s in ((60, 400), (70, 1000)):
        (folder / "cpu.stat").write_text(f"usage_usec {cpu_s * 10**6}")
        write_process(tmp_path / "proc", pid, 1, "python", CGROUPS["v2"])
        time.sleep(0.05)
        node.look()
        shutil.rmtree(tmp_path / f"proc/{pid}")
    assert [record.cpu_s for record in node.records if isinstance(record, HostUse)] == [400, 600]


def test_one_jobs_odd_environment_does_not_disturb_the_others(node):
    node.step(31, SLURM_JOB_GPUS="9" * 5000 + ",²,1", SLURM_HET_JOB_ID="9" * 5000, SLURM_RESTART_COUNT="9" * 30)
    assert node.look() == ["b 31 environment"] and node.holders()[-1].restart is None


def test_a_restarted_monitor_finds_the_prologs_notes(node, tmp_path):
    node.hook("prolog", 31, SLURM_JOB_GPUS="0")
    assert node.look() == Node(tmp_path).look() == ["a 31 prolog"]


@pytest.mark.parametrize("hooks", ["absent", "/dev/null", "/proc", "it's $(odd) `x`"])
def test_the_hook_cannot_fail(hooks, tmp_path):
    write_monitor_setup(tmp_path, tmp_path / "store", MonitorOptions(hooks=tmp_path / hooks))
    done = subprocess.run([tmp_path / "fallow-hook"], env={"SLURM_JOB_ID": "1"}, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def write_process(proc, pid, parent, name, cgroup, title="", uid=1000):
    (proc / str(pid)).mkdir(parents=True)
    fields = ["S", parent, *[0] * 17, time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 10**7 + 1, *[0] * 30]
    files = {"stat": f"{pid} ({name}) {' '.join(map(str, fields))}", "status": f"Name:\tx\nUid:\t{uid}\t0\n"}
    for file, text in (files | {"cgroup": cgroup, "cmdline": title}).items():
        (proc / str(pid) / file).write_text(text)


CGROUPS = {
    "v1": "5:cpu,cpuacct:/slurm/uid_1000/job_31/step_0/task_0\n4:memory:/slurm/uid_1000/job_31/step_0\n"
    "0::/system.slice/slurmd.service\n",
    "v1 of Debian": "5:cpuacct:/slurm_n1/uid_1000/job_31/step_0\n4:memory:/slurm_n1/uid_1000/job_31/step_0\n",
    "v2": "0::/system.slice/slurmstepd.scope/job_31/step_0/user/task_0\n",
    "v2 of Debian": "0::/system.slice/n1_slurmstepd.scope/job_31/step_0/user/task_0\n",
    "v2 in another slice": "0::/hpc.slice/slurmstepd.scope/job_31/step_0/user/task_0\n",
    "SLUID": f"0::/system.slice/slurmstepd.scope/{SLUID}/step_0/user/task_0\n",
}


@pytest.mark.parametrize("cgroup", CGROUPS.values(), ids=CGROUPS)
def test_an_orphan_is_known_by_its_cgroup_which_also_counts_its_use(cgroup, tmp_path):
    node = Node(tmp_path, proc=tmp_path / "proc")
    write_process(tmp_path / "proc", 50, 1, "slurmstepd", cgroup, "slurmstepd: [31.0]", uid=0)
    write_process(tmp_path / "proc", 60, 1, "odd) name", cgroup)
    counters = {
        "cpu.stat": "usage_usec 2500000\n",
        "cpuacct.usage": "2500000000\n",
        "memory.stat": f"anon {3 << 20}\nfile {9 << 30}\nshmem {1 << 20}\ntotal_rss {4 << 20}\n",
    }
    for controller, path in parse_job_cgroup(cgroup).paths.items():
        (folder := tmp_path / f"sys/fs/cgroup/{controller}{path}").mkdir(parents=True)
        for name, text in counters.items():
            (folder / name).write_text(text)
    node.uses("b", 60)
    time.sleep(0.05)
    assert node.look() == ["b 31 process"]
    assert [(r.cpu_s, r.memory_mib) for r in node.records if isinstance(r, HostUse)] == [(2.5, 4)]


def test_the_prolog_names_a_sluid(tmp_path):
    node = Node(tmp_path, proc=tmp_path / "proc")
    node.hook("prolog", 31, SLURM_JOB_GPUS="0", SLURM_JOB_SLUID=SLUID)
    write_process(tmp_path / "proc", 60, 1, "python", CGROUPS["SLUID"])
    node.uses("a", 60)
    assert node.look() == ["a 31 prolog"]


def test_a_user_cannot_pose_as_a_job(tmp_path):
    node = Node(tmp_path, proc=tmp_path / "proc")
    own_cgroup = "0::/user.slice/user-4321.slice/slurmstepd.scope/job_31/step_0\n"
    write_process(tmp_path / "proc", 50, 1, "slurmstepd", own_cgroup, "slurmstepd: [31.batch]", uid=4321)
    node.uses("a", 50)
    assert node.look() == ["a 4321 process"]


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("", "ab"),
        ("AutoDetect=nvml", "ab"),
        ("Name=gpu File=/dev/nvidia[0-3]", "cd"),
        (
            "NodeName=n[2-4] Name=gpu File=/dev/nvidia0\nNodeName=n[1,9] Name=gpu File=/dev/nvidia[1,3] # two",
            "db",
        ),
        ("name=gpu file=/dev/nvidia3\nName=shard Count=8 File=/dev/nvidia3\nName=gpu \\\n File=/dev/nvidia0", "bc"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0,3]", "bc"),
        ("AutoDetect=nvml\nNodeName=n1 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]", "cd"),
    ],
)
def test_slurms_numbers_follow_gres_conf(gres, expected):
    found = named_devices("0,1,7,NoDevFiles", parse_numbering(gres, "n1").arrange(DEVICES), DEVICES)
    assert "".join(device.uuid[-1] for device in found) == expected


def test_network_bytes_count_once_and_survive_a_reset(tmp_path):
    def count(ethernet, words):
        files = {
            f"net/{port}/statistics/{side}_bytes": ethernet
            for port in ("eth0", "bond0", "ib0")
            for side in ("tx", "rx")
        }
        files |= {f"infiniband/mlx5_0/ports/1/counters/port_{side}_data": words for side in ("xmit", "rcv")}
        files |= {
            "net/eth0/type": 1,
            "net/bond0/type": 1,
            "net/ib0/type": 32,
            "net/eth0/device": "",
            "net/ib0/device": "",
        }
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    count(1000, 500)
    network = Network(0, tmp_path)
    count(1700, 600)
    traffic = network.read(NS)
    assert (traffic.ethernet_rx, traffic.infiniband_tx) == (700, 400)
    count(5, 700)
    traffic = network.read(2 * NS)
    assert (traffic.ethernet_rx, traffic.infiniband_tx) == (None, 400)
