"""Which job a measurement belongs to, when ids alone do not tell."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from helpers.mail_server import free_port, notify_settings
from helpers.standin.stores import fill, gpu, recording
from helpers.support import HOUR, T0, run, run_json, sacct_row, write_sacct

from fallow import notify_users, query_store, read_jobs, study_job

ALPHA = sacct_row(7, User="ann", JobIDRaw=7, Cluster="alpha", NodeList="g1")
BETA = sacct_row(7, 60, run=3500, User="bob", JobIDRaw=7, Cluster="beta", NodeList="n1")


def store_of(tmp_path, rows, *recordings):
    for nth, row in enumerate(rows):
        run("import", write_sacct(tmp_path / f"log{nth}", [row]), "--store", tmp_path / "store")
    return fill(tmp_path / "store", *recordings)


def idle(node="g1", user="ann", start_s=0, length_s=HOUR):
    found = recording(7, start_s, length_s, [gpu(0)], node=node)
    return replace(found, holders=found.holders.with_columns(user=pl.lit(user, pl.String)))


def idle_hours(store):
    """Of each job in order of submission, with the warnings."""
    notices = []
    jobs = read_jobs(store, sort=["submit"], on_notice=notices.append)
    return jobs["idle_gpu_hours"].to_list(), [n.examples for n in notices if "not joined" in n.text]


def test_of_two_clusters_jobs_with_one_id_only_the_owner_has_the_samples_and_is_mailed(tmp_path, monkeypatch):
    store = store_of(tmp_path, [ALPHA, BETA], idle())
    assert idle_hours(store) == ([1, None], [])
    assert query_store("SELECT user, gpu_hours FROM usage", store=store).rows() == [("ann", 1)]
    anns, bobs = (run_json("job", 7, store, "--cluster-name", name) for name in ("alpha", "beta"))
    assert [(job["job"]["user"], job["measured_by"]) for job in (anns, bobs)] == [("ann", "monitor"), ("bob", None)]
    assert "alpha (of ann) and beta (of bob)" in run("job", 7, store, status=2).stderr
    notify_settings(tmp_path, monkeypatch, free_port(), "least_gpu_hours = 0.5")
    mails = notify_users(store, now=datetime.fromtimestamp(T0 + 2 * HOUR, UTC)).mails
    assert [(mail.user, mail.gpu_hours) for mail in mails] == [("ann", 1)]


@pytest.mark.parametrize(
    ("node", "user", "record"),
    [
        ("g1.example.org", "ann", {}),
        ("G1", "ann", {"NodeList": "g[1-2].example.org"}),
        ("10.0.0.7", "ann", {}),
        ("g1", "1001", {}),
        ("g1", "ann", {"User": "1001"}),
        ("g1", "Ann@example.org", {}),
        ("g1", "LAB\\ann", {}),
        ("g1", "root", {}),
        ("g1", "annabella", {"User": "annabel+", "NodeList": "a1,b1,+"}),
        ("g1", None, {}),
        ("g1", "ann", {"NodeList": "", "User": ""}),
    ],
)
def test_another_spelling_or_an_unknown_name_loses_no_samples(node, user, record, tmp_path):
    store = store_of(tmp_path, [ALPHA | record], idle(node, user, length_s=360))
    assert idle_hours(store) == ([0.1], [])


@pytest.mark.parametrize(
    ("node", "user", "record"),
    [
        ("g1", "bob", {}),
        ("g10", "ann", {}),
        ("g3", None, {"NodeList": "g[1-2,4]"}),
        ("g1.beta.org", "ann", {"NodeList": "g1.alpha.org"}),
        ("g1", "1002", {"User": "1001"}),
    ],
)
def test_samples_of_another_node_or_user_stay_apart_and_a_warning_says_so(node, user, record, tmp_path):
    store = store_of(tmp_path, [ALPHA | record], idle(node, user, length_s=360))
    assert idle_hours(store) == ([None], [(f"job 7 on {node}",)])
    assert query_store("SELECT user, gpu_hours FROM usage", store=store).rows() == [(user, 0.1)]
    assert f"job 7 on {node}" in run("job", 7, store).stderr


@pytest.mark.parametrize(
    ("user", "beta", "expected"),
    [
        (None, {}, [0.1, None]),
        (None, {"NodeList": ""}, [0.1, None]),
        ("bob", {"NodeList": "g1"}, [None, 0.1]),
        (None, {"NodeList": "g1"}, [None, None]),
        ("ann", {"NodeList": "g1", "User": "ann"}, [None, None]),
    ],
)
def test_samples_that_fit_two_clusters_equally_go_to_neither(user, beta, expected, tmp_path):
    assert (
        idle_hours(store_of(tmp_path, [ALPHA, BETA | beta], idle(user=user, start_s=60, length_s=360)))[0] == expected
    )


def test_without_records_two_users_jobs_with_one_id_are_two_runs(tmp_path):
    seen = (idle(node, user, length_s=360) for node, user in [("g1", "ann"), ("g2", "1001"), ("n1", "bob")])
    store = store_of(tmp_path, [], *seen)
    usage = query_store("SELECT nodes, gpu_hours FROM usage ORDER BY nodes", store=store)
    assert usage.rows() == [(1, 0.1), (2, 0.2)]


def test_two_clusters_nodes_of_one_name_keep_their_jobs_traces_and_periods_apart(tmp_path):
    stalling = np.tile(np.repeat(np.float32([90, 0]), [80, 20]), 60)
    bobs = recording(7, 600, 600, [gpu(stalling)], user="bob", first_gpu=1)
    anns = (recording(7, start_s, 600, [gpu(50)], user="ann", job_start_s=0) for start_s in (0, 1200))
    between_her_steps = recording(8, 600, 600, [gpu(99)], user="cy")
    store = store_of(tmp_path, [ALPHA, BETA | {"NodeList": "g1"}], *anns, bobs, between_her_steps)
    first, second = (study_job(7, store, cluster_name=name) for name in ("alpha", "beta"))
    assert (first.sm_active_pct, second.sm_active_pct) == (50, pytest.approx(72))
    assert [study.trace.buckets["sm most"].max() for study in (first, second)] == [50, 90]
    assert first.periods.is_empty() and second.periods["period_s"].to_list() == [pytest.approx(10, rel=0.02)]
