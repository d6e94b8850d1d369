"""Measured figures on clusters that are not tidy. tests/data/README.md says where the logs come from."""

import json
from datetime import datetime

import pytest
from helpers.support import CAPTURES, HOUR, T0, refusal, run, run_json, sacct_row, undocumented, write_sacct

RECORD, BUSY = CAPTURES / "record", CAPTURES / "busy-site/busy-site.zip"
ALPHA = "--cluster", RECORD / "alpha.toml", "--timezone", "UTC"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The JSON, with the terminal's text as `said`. Replays are left out: they change no measured figure."""
    monkeypatch.setattr("fallow.api.report._replayed", lambda *_, **__: (None, None, None, []))

    def make(*arguments):
        command = "report", *arguments, "--out", tmp_path / "r.html"
        study = run_json(*command)
        assert not undocumented(study)
        return study | {"said": " ".join(run(*command).stdout.split()), "page": (tmp_path / "r.html").read_text()}

    return make


def test_thirteen_missing_days_lower_neither_use_nor_the_cost_of_an_hour(report):
    study = report(RECORD / "gap13d.txt.gz", *ALPHA)
    assert study["use"]["used_pct"] == pytest.approx(72, abs=1.5) and "lack 13 days" in study["warnings"][0]
    whole, gapped = (
        run_json("price", RECORD / log, *ALPHA, "--gpu-cost", 30000, "--core-cost", 100)["su_per_gpu_hour"]
        for log in ("alpha.txt.gz", "gap13d.txt.gz")
    )
    assert gapped == pytest.approx(whole, rel=0.05)


def test_how_full_is_of_the_nodes_that_were_up(report):
    study = report(RECORD / "halfdown.txt.gz", RECORD / "halfdown-events.txt", *ALPHA)
    assert (round(study["use"]["used_pct"]), round(study["use"]["down_pct"]), study["warnings"]) == (75, 50, [])
    assert "How full was the cluster? 75%" in study["said"] and "Of the 32 GPUs, 50% were down" in study["said"]


def test_a_replay_is_as_full_as_the_record_when_nodes_were_down():
    sources = RECORD / "halfdown.txt.gz", RECORD / "halfdown-events.txt"
    assert run_json("simulate", *sources, *ALPHA, "--policy", "slurm")["used_pct"] == pytest.approx(75, abs=1)


def test_mig_slices_count_as_their_share_of_a_gpu(report):
    study = report(RECORD / "mig.txt.gz", "--cluster", RECORD / "mig.toml")
    # 28 cards are full of slices, and one of the 4 whole ones is held, for 239 of every 240 minutes.
    assert (study["use"]["capacity"], study["use"]["used_pct"]) == (32, pytest.approx(100 * 29 / 32, abs=0.5))
    assert [(pool["capacity"], round(pool["duty_pct"])) for pool in study["pricing"]["sides"]] == [(32, 90)]


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [("gres/gpu:a100_3g.20gb=2", 6 / 7), ("gres/gpu:a30_2g.12gb=1", 0.5), ("gres/gpu:a100=1,gres/gpu:1g.5gb=1", 8 / 7)],
)
def test_a_jobs_slices_are_worth_their_compute_slices(tres, gpus, tmp_path):
    log = write_sacct(tmp_path / "log", [sacct_row(1, AllocTRES=f"cpu=1,{tres},node=1")])
    for command in ("jobs", "usage"):
        assert run_json(command, log)[0]["gpu_hours"] == pytest.approx(gpus, abs=1e-4)


def test_a_submit_time_in_1970_is_rejected_and_moves_no_mean(report, tmp_path, monkeypatch):
    study = report(RECORD / "clock-1970.txt.gz", *ALPHA)
    assert round(study["waits"]["overall"]["mean_wait_s"] / 60) == 17 and "Rejected 1 row" in study["warnings"][0]
    # An earlier release stored the row.
    with monkeypatch.context() as patch:
        patch.setattr("fallow.formats.jobs.timing.impossible_times", tuple)
        run("import", RECORD / "clock-1970.txt.gz", "--store", tmp_path / "store", *ALPHA)
    stored = report(tmp_path / "store")
    assert len(run_json("jobs", tmp_path / "store")) == 1295 and "impossible time" in stored["warnings"][0]
    assert stored["waits"] == study["waits"]


def test_runs_that_stand_twice_in_one_file_are_refused_or_count_once(report, tmp_path):
    assert "100 runs stand twice" in refusal(
        "import", RECORD / "tz-onefile.txt.gz", *ALPHA, "--store", tmp_path / "store"
    )
    assert not (tmp_path / "store").exists()
    study = report(RECORD / "tz-onefile.txt.gz", *ALPHA)
    assert study["jobs"] == 1295 and "100 runs stand twice" in study["warnings"][0]


def test_a_preempted_run_is_no_extra_job_and_no_misjudged_limit(report):
    study = report(BUSY)
    assert (study["jobs"], study["runs"], study["limits"]["jobs"], study["waits"]["overall"]["jobs"]) == (
        518,
        620,
        518,
        518,
    )
    assert round(study["waits"]["overall"]["mean_wait_s"] / 60) == 24
    for table in ("by_outcome", "by_account", "by_user"):
        assert sum(row["jobs"] for row in study[table]) == 518
    assert sum(row["jobs"] for row in run_json("usage", BUSY, "--by", "partition")) == 518
    scavenged = run_json("usage", BUSY, "--partition", "scavenge")[0]
    spare = study["preemptible"]
    assert (spare["jobs"], spare["preempted_runs"]) == (scavenged["jobs"], 102)
    assert (spare["hours"], spare["preempted_hours"]) == pytest.approx(
        (scavenged["gpu_hours"], scavenged["preempted_gpu_hours"])
    )
    assert "Preemptible work was 21% of what jobs held" in study["said"]


def test_a_reservation_without_flags_is_reserved_and_never_idle_while_jobs_waited(report):
    use = report(BUSY, "--since", 1798630632, "--until", 1798633032)["use"]
    assert (use["reserved_hours"], use["idle_hours"], use["idle_wanted_hours"]) == pytest.approx((22 * 40 / 60, 0, 0))


def test_a_job_that_held_more_gpus_than_it_asked_for_is_told_so():
    study = run_json("job", 65, BUSY)
    assert study["findings"][0]["evidence"] == "It asked for 1 GPU, and held 4."
    assert "--gpus-per-node=1 " in study["sbatch"]


def test_a_later_snapshot_with_one_more_node_leaves_the_past_as_it_was(report, tmp_path):
    for source in (BUSY, BUSY.with_name("busy-site-later.zip")):
        run("import", source, "--store", tmp_path / "store")
    use = report(tmp_path / "store", "--until", "2026-12-31")["use"]
    assert (use["capacity"], round(use["used_pct"])) == (22, 70)
    assert report(tmp_path / "store")["use"]["capacity_hours"] == pytest.approx(use["capacity_hours"] + 26 * 24)


def test_an_account_covers_its_children(report):
    source = BUSY.with_name("busy-site-account-tree.zip")
    parent, children = (report(source, "--account", names) for names in ("science", "bio,chem"))
    assert 0 < parent["jobs"] == children["jobs"] < 518 and parent["use"] == children["use"]
    assert parent["warnings"] == children["warnings"]
    for command in ("jobs", "usage"):
        assert run_json(command, source, "--account", "science") == run_json(command, source, "--account", "bio,chem")


def test_a_qos_can_be_chosen(report):
    assert report(BUSY, "--qos", "DEBUG")["jobs"] == len(run_json("jobs", BUSY, "--qos", "debug")) == 8
    assert "QOS include debug, normal" in refusal("report", BUSY, "--qos", "paid")
    assert "debug" not in json.dumps(report(BUSY, "--qos", "debug", "--anonymize")["filter"])


def test_a_report_on_one_account_does_not_call_the_cluster_empty(report):
    study = report(CAPTURES / "uni/jobs.txt.gz", "--cluster", CAPTURES / "uni/slurm.conf", "--account", "lab3")
    assert (round(study["use"]["used_pct"]), round(study["use"]["full_pct"])) == (6, 56)
    assert "How full was" not in study["said"] + study["page"] and "All jobs together held 56%" in study["said"]


def test_a_partitions_nodes_are_as_full_as_every_partitions_jobs_made_them(report):
    study = report(BUSY, "--partition", "owner")
    on_its_nodes = [job for job in run_json("jobs", BUSY) if job["node_list"] in ("a1", "a2", "a[1-2]")]
    use = study["use"]
    end = datetime.fromisoformat(study["covers"][-1][1])
    spans = ((job["gpus"], *(datetime.fromisoformat(job[edge]) for edge in ("start", "end"))) for job in on_its_nodes)
    held_s = sum(gpus * (min(last, end) - min(first, end)).total_seconds() for gpus, first, last in spans)
    assert use["used_hours"] + use["unselected_hours"] == pytest.approx(held_s / HOUR)
    assert f"How full were the chosen partitions' nodes? {use['full_pct']:.0f}%" in study["said"]


def test_the_first_screen_says_where_gpu_types_differ(report):
    study = report(CAPTURES / "centre/jobs.txt.gz", "--cluster", CAPTURES / "centre/slurm.conf", "--timezone", "UTC")
    assert {row["name"]: round(row["full_pct"]) for row in study["by_gpu_type"]} == {"a100": 30, "h100": 99}
    assert "How full was the cluster? 30% to 99%" in study["said"]
    assert "16 h100 GPUs were 99% full, with a mean wait of 7.5 h" in study["said"] and "were 91% full" in study["said"]


def test_the_first_screen_says_where_partitions_differ(report, tmp_path):
    conf = "NodeName=g[1-3] CPUs=8 Gres=gpu:4\n"
    conf += "PartitionName=a Nodes=g1\nPartitionName=b Nodes=g[2-3]\nPartitionName=c Nodes=g3\n"
    (tmp_path / "conf").write_text(conf)
    rows = [sacct_row(1, gpus=4, Partition="a"), sacct_row(2, Partition="b"), sacct_row(3, Partition="c")]
    study = report(write_sacct(tmp_path / "log", rows), "--cluster", tmp_path / "conf")
    assert [(row["name"], row["full_pct"]) for row in study["by_partition"]] == [("a", 100), ("b,c", 25)]
    assert "25% to 100%" in study["said"] and "The 8 GPUs of b and c were 25% full" in study["said"]


def test_an_id_that_comes_round_again_is_another_job(report, tmp_path):
    rows = [
        sacct_row(1, State="REQUEUED"),
        sacct_row(1, HOUR + 5),
        sacct_row(1, 9 * 24 * HOUR, Submit=T0 + 9 * 24 * HOUR),
    ]
    study = report(write_sacct(tmp_path / "log", rows))
    assert (study["jobs"], study["runs"]) == (2, 3)
