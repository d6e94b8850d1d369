"""Seeded damage to real files: each is reported on or refused with a message, and none crashes."""

import random

import pytest
from helpers.mutation import damaged
from helpers.support import CAPTURES, seeds
from test_saved_files import CSV, SWF

import fallow

LAB = CAPTURES / "slurm-24.11"
LOGS = [CSV.encode(), SWF.encode() + b"2 9 0 70 8 -1 -1 8 -1 -1 0 7 3 -1 1 -1 -1 -1\n" * 2]
LOGS += [(LAB / name).read_bytes() for name in ("sacct-P-X.txt", "sacct-epoch-us.txt", "sacct-fixed.txt", "sacct.json")]


@pytest.mark.parametrize("seed", seeds(40, 600))
def test_damage_never_crashes(seed, tmp_path):
    rng = random.Random(seed)
    (tmp_path / "log").write_bytes(damaged(LOGS[seed % len(LOGS)], rng))
    (tmp_path / "nodes").write_bytes(damaged((LAB / "scontrol-nodes.txt").read_bytes(), rng))
    cluster = rng.choice([{}, {"file": tmp_path / "nodes"}, {"nodes": 2}, {"nodes": 2, "gpus_per_node": 2}])
    try:
        study = fallow.study_cluster(tmp_path / "log", cluster=fallow.ClusterOptions(**cluster))
    except fallow.InputError as error:
        assert len(str(error)) > 20
    else:
        fallow.write_report(study, tmp_path / "r.html")
        assert study.runs == fallow.read_jobs(tmp_path / "log", on_notice=lambda _: None).height
