"""When `fallow notify` cancels a job, and what it mails. Slurm is two scripts here, and real in test_live_notify.py."""

import os
from dataclasses import replace

import pytest
from helpers.mail_server import mail_server, notify_settings
from helpers.monitors import until
from helpers.standin.states import gpu_state, moment, publish, publishing
from helpers.standin.stores import fill, gpu, recording
from helpers.support import T0, sacct_row, write_sacct

from fallow import notify_users
from fallow.notify import cancelling, mail_log, present
from fallow.slurm import commands, sacct
from fallow.store.states import read_state, state_path

# The job is warned of after 2 minutes. The store has 2 more, and the 10 after those are only in the nodes' states.
WARNED, STORED, NOW = T0 + 120, T0 + 240, T0 + 840
NODES = ("g1", "g2")
RUNNING = sacct_row(7, gpus=2, nodes=2, JobIDRaw=7, State="RUNNING", End="Unknown", ElapsedRaw=60, NodeList="g[1-2]")
CANCELLED = {"State": "CANCELLED by 0", "End": NOW, "ElapsedRaw": 840}


class Site:
    def __init__(self, folder, inbox):
        self.folder, self.store, self.inbox = folder, folder / "store", inbox
        (folder / "bin").mkdir()
        self.script("sacct", f'[ "$1" = --helpformat ] && echo {" ".join(RUNNING)} || cat {folder}/record')
        self.record()
        self.scancel_leaves(CANCELLED)

    def script(self, name, text):
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def record(self, changes=None, name="record"):
        write_sacct(self.folder / name, [RUNNING | (changes or {})])

    def scancel_leaves(self, changes, then=""):
        self.record(changes, "after")
        self.script("scancel", f'cd {self.folder}; echo "$*" >> calls; cp after record; {then}')

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines() if (self.folder / "calls").exists() else []

    def add_samples(self, start_s):
        fill(self.store, *(recording(7, start_s, 120, [gpu(0)], node=node, job_start_s=0) for node in NODES))

    def notify(self, send=True, now=NOW, states=None):
        with publishing(
            self.store, now, {node: [idle(node, read=now)] for node in NODES} if states is None else states
        ):
            return notify_users(self.store, send=send, now=moment(now))

    def spared(self, **options):
        """Why, which a dry run and a real one must agree on."""
        results = [self.notify(send, **options) for send in (False, True)]
        assert [(result.mails, result.cancelled_job_ids) for result in results] == [((), ())] * 2 and not self.calls
        dry, real = ([str(notice) for notice in result.notices if notice.source == "job 7"] for result in results)
        assert dry == real
        return "\n".join(real)


def idle(node, index=0, job=7, read=NOW - 1, idle_since=T0, **more):
    return gpu_state(node, index, job, read, idle_since, **more)


def told(result):
    return [(mail.kind, mail.status) for mail in result.mails]


@pytest.fixture
def unwarned(tmp_path, monkeypatch):
    monkeypatch.setattr(present, "POLL_S", 0.02)
    monkeypatch.setattr(cancelling, "ENDING_S", 0)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    with mail_server() as inbox:
        notify_settings(tmp_path, monkeypatch, inbox.port, 'warn_idle_after = "1m"\ncancel_after_warning = "1m"')
        site = Site(tmp_path, inbox)
        site.add_samples(0)
        yield site


@pytest.fixture
def site(unwarned):
    assert told(unwarned.notify(now=WARNED)) == [("warning", "sent")]
    unwarned.add_samples(120)
    return unwarned


def test_a_job_that_is_idle_now_is_cancelled_and_its_owner_told_once(site):
    dry = site.notify(send=False)
    assert (told(dry), dry.cancelled_job_ids, site.calls) == ([("cancelled", "planned")], ("7",), [])
    real = site.notify()
    assert (told(real), real.cancelled_job_ids) == ([("cancelled", "sent")], ("7",))
    assert real.mails[0].body == dry.mails[0].body and told(site.notify()) == []
    assert site.calls == ["--state=RUNNING --user=u1 7"]


@pytest.mark.parametrize(
    ("gpus", "reason"),
    [
        ([idle("g2", idle_since=None, last_active=NOW - 1)], "GPU 0 of g2 has worked again"),
        ([idle("g2", idle_since=STORED + 5, last_active=STORED + 5)], "GPU 0 of g2 has worked again"),
        ([idle("g2", idle_since=STORED - 30, last_active=STORED - 40)], "GPU 0 of g2 has worked again"),
        ([idle("g2", idle_since=STORED + 20)], "went unmeasured"),
        ([idle("g2", read=NOW - 60)], "is 60 s old"),
        ([idle("g2", read=None, idle_since=None)], "has no reading"),
        ([idle("g2", read=NOW + 100)], "has no reading"),
        ([idle("g2", job=8)], "changed hands"),
        ([idle("g2", user="bob")], "changed hands"),
        ([idle("g2", held_since=STORED + 60)], "changed hands"),
        ([idle("g2"), idle("g2", 1)], "GPU 1 of g2 has changed hands"),
        ([], "does not see GPU-g2-0"),
    ],
)
def test_a_doubt_about_one_gpu_on_one_node_spares_the_job(gpus, reason, site):
    assert reason in site.spared(states={"g1": [idle("g1")], "g2": gpus})


def test_a_neighbours_work_does_not_spare_it(site):
    states = {"g1": [idle("g1")], "g2": [idle("g2"), idle("g2", 1, job=8, idle_since=None, last_active=NOW - 1)]}
    assert site.notify(states=states).cancelled_job_ids == ("7",)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is damaged"),
        (b'{"format_version": 1, "node": "g2", "time": "2026-01-01T00:14:00", "gpus": []}', "is damaged"),
        (b'{"format_version": 1, "node": "\xff"}', "is damaged"),
        (b"[" * 100_000, "is damaged"),
        (b'{"format_version": 2}', "format version 2"),
        (b'{"format_version": 1, "node": "g1", "time": "2026-01-01T00:14:00Z", "gpus": []}', "of another node"),
    ],
    ids=["empty", "no zone", "not text", "nested", "newer", "misplaced"],
)
def test_a_state_that_cannot_be_read_spares_the_job(content, reason, site):
    state_path(site.store, "g2").write_bytes(content)
    assert reason in site.spared(states={"g1": [idle("g1")]})


def test_samples_without_a_monitor_never_cancel(unwarned):
    assert told(unwarned.notify(now=WARNED, states={})) == [("warning", "sent")]
    later = (recording(7, 120, 120, [gpu(0)], node=node, job_start_s=0) for node in NODES)
    fill(unwarned.store, *(replace(found, source="prometheus") for found in later))
    assert "no monitor publishes the state of g1" in unwarned.spared(now=STORED, states={})


def test_a_node_of_the_job_without_samples_spares_it(site):
    site.record({"NodeList": "g[1-3]"})
    assert "no samples of it from g3" in site.spared()


@pytest.mark.parametrize(("ahead_s", "reason"), [(200, "is 200 s ahead"), (0, "has stopped renewing")])
def test_the_last_state_of_a_dead_node_is_not_believed_whatever_its_clock_said(ahead_s, reason, site, monkeypatch):
    monkeypatch.setattr(present, "RENEWAL_S", 0.2)
    for node in NODES:
        publish(site.store, node, NOW + ahead_s, [idle(node, read=NOW + ahead_s)])
    assert reason in site.spared(states={})


@pytest.mark.parametrize("event", ["wakes", "grows old"])
def test_the_readings_are_checked_last_of_all(event, site, monkeypatch):
    states, add, now = {node: [idle(node)] for node in NODES}, mail_log.MailLog.add, [NOW]

    def slow_add(self, entry):
        add(self, entry)
        if event == "wakes":
            states["g2"][0] = idle("g2", idle_since=None, last_active=NOW)
            until(lambda: read_state(site.store, "g2").gpus[0].last_active)
        else:
            now[0] = NOW + 60

    monkeypatch.setattr(mail_log.MailLog, "add", slow_add)
    monkeypatch.setattr("fallow.ingest.inputs.Inputs.now", lambda _: moment(now[0]))
    result = site.notify(states=states)
    assert (result.mails, site.calls) == ((), [])
    assert ("has worked again" if event == "wakes" else "61 s old") in str(result.notices[-1])


def test_a_job_that_is_requeued_during_the_run_is_spared(site):
    site.record({"Start": NOW, "Submit": NOW, "Eligible": NOW}, "requeued")
    answer = f"cd {site.folder}; cat record; cp requeued record"
    site.script("sacct", f'if [ "$1" = --helpformat ]; then echo {" ".join(RUNNING)}; else {answer}; fi')
    result = site.notify()
    assert (result.mails, site.calls) == ((), []) and "requeued" in str(result.notices[-1])


def test_no_warning_goes_to_a_job_that_works_again(unwarned):
    states = {"g2": [idle("g2", idle_since=WARNED + 9, last_active=WARNED + 9)]}
    assert "No warning, because it has worked again" in unwarned.spared(states=states)


@pytest.mark.parametrize("then", ["", "echo 'Socket timed out on send/recv operation' >&2; exit 1"])
def test_the_mail_waits_until_the_job_has_ended(then, site):
    site.scancel_leaves({}, then)
    result = site.notify()
    assert (told(result), result.cancelled_job_ids, result.failed) == ([("cancelled", "not_cancelled")], (), True)
    site.record(CANCELLED)
    assert [told(site.notify(send)) for send in (False, True, True)] == [
        [("cancelled", "planned")],
        [("cancelled", "sent")],
        [],
    ]
    assert len(site.inbox.mails) == 2 and len(site.calls) == 1


def test_a_scancel_that_did_nothing_is_tried_again(site):
    site.scancel_leaves({})
    site.notify()
    site.scancel_leaves(CANCELLED)
    assert [told(site.notify()) for _ in range(2)] == [[("cancelled", "sent")], []] and len(site.calls) == 2


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("end", [{"State": "COMPLETED"}, {"State": "CANCELLED by 1001", "End": NOW + 3600}])
def test_a_job_that_ended_in_another_way_is_never_called_cancelled(end, at_once, site):
    site.scancel_leaves(CANCELLED | end if at_once else {})
    results = [site.notify()]
    site.record(CANCELLED | end)
    results += [site.notify(), site.notify()]
    assert len(site.inbox.mails) == 1 and [result.cancelled_job_ids for result in results] == [()] * 3
    assert sum("not by Fallow's scancel" in notice.text for result in results for notice in result.notices) == 1


def test_a_refused_scancel_is_reported_and_mails_nobody(site):
    site.scancel_leaves({}, "echo 'Access/permission denied' >&2; exit 1")
    (mail,) = site.notify().mails
    assert mail.status == "not_cancelled" and "permission denied" in mail.problem
    site.record(CANCELLED)
    assert told(site.notify()) == [] and len(site.inbox.mails) == 1


def test_slurms_commands_keep_only_the_variables_that_say_how_to_reach_it(monkeypatch):
    kept = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET"}
    cleared = {
        "SLURM_CLUSTERS",
        "SCANCEL_BATCH",
        "SACCT_FEDERATION",
        "SQUEUE_USERS",
        "SCONTROL_FEDERATION",
        "SINFO_ALL",
    }
    for name in kept | cleared:
        monkeypatch.setenv(name, "1")
    passed = {line.partition("=")[0] for line in commands.run(["env"]).decode().splitlines()}
    assert passed & (kept | cleared) == kept and "--local" in next(sacct.Query(["JobID"]).jobs(["7"]))
