"""Slurm's configuration, as sites save it."""

from pathlib import Path

import pytest
from helpers.support import CAPTURES, public, refusal, run_json, sacct_row, write_sacct

from fallow.formats.cluster.sacctmgr import read_listing
from fallow.formats.cluster.slurm_settings import read_settings
from fallow.slurm.scheduling import Scheduling
from fallow.slurm.site import Partition, Site

CONF = """
ClusterName=lab  # PriorityWeightAge=1
PriorityType=priority/multifactor
priorityweightage = 1000
PriorityWeightFairshare=5 PriorityMaxAge=14-0
PriorityDecayHalfLife=0
SchedulerParameters=bf_window=2880,\\
    bf_max_job_test=0,bf_busy_nodes
SelectTypeParameters=CR_Core_Memory,CR_LLN
PartitionName=DEFAULT PriorityTier=3
PartitionName=a Nodes=n1 QOS=Small
PartitionName=b Nodes=n1 PriorityTier=1 PriorityJobFactor=7
"""


def settings(text, version=None):
    return read_settings({Path("slurm.conf"): text}, version)


def test_slurm_conf():
    site = settings(CONF)
    assert site.scheduling == Scheduling(
        multifactor=True, weight_age=1000, weight_fair_share=5, max_age_s=14 * 86400, half_life_s=0,
        bf_window_s=2 * 86400, bf_busy_nodes=True, least_loaded=True,
    )  # fmt: skip
    assert site.partitions == {"a": Partition(3, 1, "small"), "b": Partition(1, 7)} and site.unmodelled == ()


@pytest.mark.parametrize("version", ["22.05", "24.11"])
def test_scontrols_output(version):
    names = ("scontrol-config.txt", "scontrol-partitions.txt")
    site = read_settings({Path(name): (CAPTURES / f"slurm-{version}" / name).read_text() for name in names})
    assert site.scheduling == Scheduling(
        multifactor=True, weight_age=1000, weight_fair_share=10000, weight_qos=1000, calc_period_s=60,
        bf_interval_s=1, sched_interval_s=1, preempt_pause_s=12,
        **dict.fromkeys(("modern_backfill", "ends_in_grace_count", "signal_outlasts_run"), version == "24.11"),
    )  # fmt: skip
    assert site.version[:2] == tuple(map(int, version.split(".")))
    assert [own.text for own in site.unmodelled] == ["SchedulerParameters=batch_sched_delay=0", "JobSubmitPlugins=lua"]


def test_another_sites_output():
    site = settings(public("slurm-public/gcm/sample-scontrol-show-config-output.txt").read_text())
    assert (site.scheduling.bf_window_s, site.scheduling.bf_max_job_user) == (3 * 86400, 128)
    assert site.unmodelled[0].text == "SchedulerParameters=defer"
    listing = public("slurm-public/gcm/sample-sacctmgr-qos.txt").read_text()
    qos = read_listing(Site(), listing, Path("qos")).qos["normal2"]
    assert (qos.per_user["gres/gpu"], qos.total["mem"], qos.over_partition) == (1024, 1800 * 2**20, True)


def test_a_whole_file_replaces_earlier_ones_and_a_part_adds_to_them():
    new = (CAPTURES / "slurm-24.11/scontrol-config.txt").read_text()
    whole, part = (
        read_settings({Path("new"): new, Path("old"): f"{name}\nPriorityWeightAge=5"}) for name in ("ClusterName=a", "")
    )
    assert (whole.scheduling.weight_qos, part.scheduling.weight_qos, whole.version) == (0, 1000, (24, 11, 5))
    assert settings("PriorityWeightAge=5").enforces_limits and not whole.enforces_limits
    assert settings("SchedulerParameters=bf_window=50000,bf_resolution=7200").scheduling == Scheduling()


def test_the_default_priority_plugin_follows_the_version():
    conf = "PriorityWeightAge=10\n"
    assert [settings(conf, version).scheduling.has_weights for version in ((23, 2), (23, 11), None)] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ClusterName=a\nPriorityWeightAge=high\n", "line 2: PriorityWeightAge=high"),
        ("PriorityMaxAge=soon\n", "line 1: 'soon'"),
        ("SchedulerParameters=bf_window=1d\n", "bf_window=1d"),
        ("PriorityWeightTRES=CPU\n", "PriorityWeightTRES"),
        ("PartitionName=a PriorityTier=top\n", "PriorityTier=top"),
        ("Include absent.conf\n", "absent.conf"),
        ("Name|Priority\nnormal|0|1\n", "line 2: 3 fields"),
        ("Name|MaxTRESPU\nnormal|gres/gpu=many\n", "line 2: 'many'"),
        ("      Name   Priority\n---------- ----------\n    normal          0\n", "sacctmgr -P"),
        ("", "is not slurm.conf"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "given").write_text(text)
    log = write_sacct(tmp_path / "log", [sacct_row(1)])
    assert cause in refusal("simulate", log, "--policy", "slurm", "--slurm-config", tmp_path / "given")


def test_configuration_named_as_a_source_is_pointed_to_its_option(tmp_path):
    (tmp_path / "qos").write_text("Name|Priority|MaxJobsPU\nnormal|0|3\n")
    for path in (tmp_path / "qos", CAPTURES / "slurm-24.11/scontrol-config.txt"):
        assert f"--slurm-config {path}" in refusal("jobs", path)


def test_a_collection_and_a_store_bring_their_own_configuration():
    for source in ("collection.zip", "store"):
        model = run_json("simulate", CAPTURES / "format-1" / source, "--policy", "slurm")["model"]
        assert model["configured"] and model["slurm_version"].startswith(("22.05", "24.11"))


def test_backfill_is_off_whichever_line_comes_first():
    lines = ["SchedulerParameters=bf_interval=-1", "SchedulerType=sched/backfill"]
    assert [settings("\n".join(order)).scheduling.backfill for order in (lines, lines[::-1])] == [False, False]
