"""`fallow notify`, against a real SMTP server. Cancelling is in test_live_notify.py."""

import fcntl
import json
import ssl
import subprocess
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pytest
from aiosmtpd.smtp import AuthResult
from helpers.mail_server import free_port, mail_server, notify_settings
from helpers.standin.stores import fill, gpu, recording
from helpers.support import HOUR, T0, jobstats, refusal, run, run_json, sacct_row, undocumented, write_sacct

from fallow import FallowError, notify_users

DAY = 24 * HOUR
SINCE = ("--since", "2026-01-01")


@pytest.fixture
def inbox():
    with mail_server() as found:
        yield found


@pytest.fixture
def configure(inbox, tmp_path, monkeypatch):
    notify_settings(tmp_path, monkeypatch, inbox.port)
    return partial(notify_settings, tmp_path, monkeypatch, inbox.port)


def wasteful(number, user, hours=10, day=0, **changes):
    return (
        sacct_row(
            number, day * DAY, run=hours * HOUR, User=user, TimelimitRaw=60 * hours + 60, AdminComment=jobstats([0], 0)
        )
        | changes
    )


def store_of(tmp_path, *rows):
    run("import", write_sacct(tmp_path / "log", rows), "--store", tmp_path / "store")
    return tmp_path / "store"


def at(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC)


def test_a_dry_run_sends_nothing_and_each_user_gets_one_digest_once(inbox, configure, tmp_path):
    good = wasteful(4, "cy", AdminComment=jobstats([95], 70_000))
    chained = good | {"JobID": 6, "State": "TIMEOUT", "TimelimitRaw": 600}
    store = store_of(
        tmp_path, wasteful(1, "ann"), wasteful(2, "ann", 30), wasteful(3, "bo"), good, chained, wasteful(5, "di", 2)
    )
    shown = run("notify", store, *SINCE).stdout
    assert "To: ann@example.org" in shown and "2 mails would go out" in shown
    assert inbox.mails == [] and not (store / "notified.jsonl").exists()
    result = run_json("notify", store, *SINCE, "--send")
    assert [(m["user"], m["job_ids"], m["gpu_hours"], m["status"]) for m in result["mails"]] == [
        ("ann", ["2", "1"], 40, "sent"),
        ("bo", ["3"], 10, "sent"),
    ]
    assert not undocumented(result) and inbox.recipients == ["ann@example.org", "bo@example.org"]
    assert (
        "40 GPU-hours" in inbox.mails[0]["Subject"] and "Never used the GPU: up to 30" in inbox.mails[0].get_content()
    )
    configure('digest_every = "0"')
    assert run_json("notify", store, *SINCE, "--send")["mails"] == [] and len(inbox.mails) == 2


def test_new_jobs_wait_for_the_next_digest_and_small_ones_add_up(inbox, configure, tmp_path):
    def told(day, *rows):
        return [mail.job_ids for mail in notify_users(store_of(tmp_path, *rows), send=True, now=at(day * DAY)).mails]

    assert told(1, wasteful(1, "ann", 5)) == []
    assert told(2, wasteful(2, "ann", 6, day=1)) == [("2", "1")]
    assert told(2.5, wasteful(3, "ann", day=2)) == []
    assert told(3, wasteful(3, "ann", day=2)) == [("3",)]


@pytest.mark.parametrize(
    "exemption",
    [
        'users = ["ann"]',
        'accounts = ["A1"]',
        'partitions = ["gpu"]',
        'qos = ["long"]',
        "jobs = [7]",
        'rules = ["never_used"]',
    ],
)
def test_exemptions(exemption, configure, tmp_path):
    store = store_of(tmp_path, wasteful("7_2", "ann", QOS="long"))
    assert len(run_json("notify", store, *SINCE)["mails"]) == 1
    configure('exempt_partitions = ["gpuu"]')
    assert "exempt_partitions: gpuu" in run("notify", store, *SINCE).stderr
    configure(f"exempt_{exemption}")
    assert run_json("notify", store, *SINCE)["mails"] == []


@pytest.mark.parametrize(
    ("step", "status", "again"), [("RCPT", "refused", 1), ("DATA", "refused", 1), ("HANGUP", "unconfirmed", 0)]
)
def test_a_refusal_is_retried_and_nobody_is_mailed_twice(step, status, again, inbox, configure, tmp_path):
    store = store_of(tmp_path, wasteful(1, "ann"), wasteful(2, "bo"))
    inbox.refusing["ann@example.org"] = step
    assert [mail["status"] for mail in run_json("notify", store, *SINCE, "--send", status=1)["mails"]] == [
        status,
        "sent",
    ]
    inbox.refusing.clear()
    assert len(run_json("notify", store, *SINCE, "--send")["mails"]) == again
    assert sorted(inbox.recipients) == ["ann@example.org", "bo@example.org"]


def test_a_server_that_is_down_loses_nothing(inbox, configure, tmp_path, monkeypatch):
    store = store_of(tmp_path, wasteful(1, "ann"))
    notify_settings(tmp_path, monkeypatch, free_port())
    assert "cannot use the mail server 127.0.0.1" in run("notify", store, *SINCE, "--send", status=1).stdout
    configure()
    run("notify", store, *SINCE, "--send")
    assert len(inbox.mails) == 1


def test_it_logs_in_only_over_tls_that_it_trusts(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], check=True, capture_output=True
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    (tmp_path / "password").write_text("secret\n")
    store, login = store_of(tmp_path, wasteful(1, "ann")), 'smtp_user = "me"\nsmtp_password_file = "password"\n'

    def check(server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login, given.password) == (b"me", b"secret"))

    with mail_server(tls_context=context, authenticator=check, auth_required=True) as inbox:
        notify_settings(tmp_path, monkeypatch, inbox.port, login)
        assert "smtp_security" in refusal("notify", store, *SINCE, "--send")
        notify_settings(tmp_path, monkeypatch, inbox.port, login + 'smtp_security = "starttls"')
        assert "certificate verify failed" in run("notify", store, *SINCE, "--send", status=1).stdout
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        run("notify", store, *SINCE, "--send")
    assert len(inbox.mails) == 1


@pytest.mark.parametrize(
    "name",
    [
        "x\r\nBcc: eve@example.org",
        "x\n\n.\nQUIT",
        "=?utf-8?q?x=0D=0ABcc:_eve@example.org?=",
        "x\u2028Bcc: e",
        "{{ 7*7 }} å",
    ],
)
def test_a_name_cannot_add_a_header_even_from_the_subject(name, inbox, configure, tmp_path):
    run("notify", "--write-templates", tmp_path / "mine")
    (tmp_path / "mine/digest.txt").write_bytes(
        "\ufeffSubject: About {{ jobs[0].name }}\r\n\r\n{{ jobs[0].name }}\r\nend".encode()
    )
    configure('templates = "mine"')
    (log := tmp_path / "log.json").write_text(
        json.dumps([wasteful(1, "ann", JobName=name), wasteful(2, "eve@evil.org,bo")])
    )
    result = run_json("notify", log, *SINCE, "--send", "--state-file", tmp_path / "state")
    assert [mail["status"] for mail in result["mails"]] == ["sent", "no_address"]
    (mail,) = inbox.mails
    assert inbox.recipients == ["ann@example.org"] and "Bcc" not in mail and mail["Subject"].startswith("About ")
    assert (
        len(mail["Subject"].splitlines()) == 1
        and mail.get_content().strip().endswith("end")
        and "49" not in mail["Subject"]
    )


@pytest.mark.parametrize(
    ("text", "complaint"), [("Subject: {{ nothing }}", "nothing"), ("Hello", "Subject"), ("\n{% if %}", "line 2")]
)
def test_a_broken_template_sends_nothing(text, complaint, inbox, configure, tmp_path):
    (tmp_path / "digest.txt").write_text(text)
    configure('templates = "."')
    assert complaint in refusal("notify", store_of(tmp_path, wasteful(1, "ann")), *SINCE, "--send") and not inbox.mails


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ('cancel_after_warning = "1h"', "needs warn_idle_after"),
        ('warn_idle_after = "soon"', "'soon' is not a duration"),
        ('warn_idle_after = "0"', "cannot be 0"),
        ('reply_to = "a@b\\nBcc: c@d"', "is not an address"),
        ('exempt_rules = ["lazy"]', "no rule 'lazy'"),
        ('exempt_users = ["ann,bo"]', "its own quotes"),
        ('exempt_user = ["ann"]', "exempt_user"),
    ],
)
def test_bad_settings_are_named(setting, complaint, configure, tmp_path):
    store = store_of(tmp_path, wasteful(1, "ann"))
    configure(setting)
    assert complaint in refusal("notify", store, *SINCE)


def test_the_ledger_survives_a_kill_and_serves_one_run_at_a_time(inbox, configure, tmp_path):
    store = store_of(tmp_path, wasteful(1, "ann"))
    run("notify", store, *SINCE, "--send")
    mail_log = store / "notified.jsonl"
    mail_log.write_bytes(mail_log.read_bytes()[:-30])
    store_of(tmp_path, wasteful(2, "bo"))
    for _ in range(2):
        run("notify", store, *SINCE, "--send")
    assert inbox.recipients == ["ann@example.org", "bo@example.org"]
    with mail_log.open() as file, pytest.raises(FallowError, match="another `fallow notify`"):
        fcntl.flock(file, fcntl.LOCK_EX)
        notify_users(store, send=True)
    before = (tmp_path / "log").read_bytes()
    assert "line 1 is damaged" in refusal("notify", store, "--send", "--state-file", tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == before


def minutes(*levels):
    return gpu(np.repeat(np.array(levels, np.float32), 6000))


IDLE, NONE = [0] * 7, np.nan


@pytest.fixture
def warned(configure, tmp_path, monkeypatch):
    """Whether a job is warned of, after 70 minutes that are given in tens. No Slurm can be asked."""
    configure('warn_idle_after = "1h"\ncancel_after_warning = "10m"')
    monkeypatch.setenv("PATH", str(tmp_path))

    def check(*recordings, gpus=2, now_s=4200, **record):
        row = sacct_row(1, gpus=gpus, State="RUNNING", End="Unknown", ElapsedRaw=60, NodeList="g1") | record
        result = notify_users(fill(store_of(tmp_path, row), *recordings), send=True, now=at(now_s))
        assert result.cancelled_job_ids == ()
        return [mail.kind for mail in result.mails] == ["warning"]

    return check


@pytest.mark.parametrize(
    ("first", "second", "options", "expected"),
    [
        (IDLE, IDLE, {}, True),
        ([90, *IDLE[1:]], IDLE, {}, True),
        ([0, 90, *IDLE[2:]], IDLE, {}, False),
        (IDLE, [0, 0, 0, NONE, 0, 0, 0], {}, False),
        (IDLE, [*IDLE[1:], NONE], {}, False),
        (IDLE, [NONE] * 7, {}, False),
        (IDLE, IDLE, {"now_s": 4200 + 21 * 60}, False),
        (IDLE, IDLE, {"gpus": 4}, False),
        (IDLE, IDLE, {"NodeList": "other7"}, False),
        (IDLE, IDLE, {"User": "bo"}, False),
        (IDLE, IDLE, {"Suspended": "00:30:00"}, False),
        (IDLE, IDLE, {"State": "COMPLETED", "End": T0 + 4200}, False),
    ],
)
def test_only_a_job_whose_gpus_were_all_seen_idle_until_now_is_warned(first, second, options, expected, warned):
    assert warned(recording(1, 0, 4200, [minutes(*first), minutes(*second)]), **options) == expected


def test_time_with_no_monitor_is_not_idle(warned):
    parts = (recording(1, start, 1900, [gpu(0)], job_start_s=0) for start in (0, 2300))
    assert not warned(*parts, gpus=1)


def test_one_warning_for_each_spell_and_no_cancelling_without_slurm(warned, inbox):
    def later(start_s, sm):
        return warned(recording(1, start_s, 4200, [minutes(*sm)], job_start_s=0), gpus=1, now_s=start_s + 4200)

    assert [later(0, IDLE), later(4200, IDLE), later(8400, [90, *IDLE[1:]])] == [True, False, True]
    assert "may be cancelled" in inbox.mails[0]["Subject"] and "for 70 min" in inbox.mails[0].get_content()


def test_a_digest_links_to_each_jobs_page(configure, tmp_path):
    configure('[portal]\nurl = "https://hpc.example.org/fallow"')
    store = store_of(tmp_path, wasteful("7_1", "ann", Cluster="east"))
    assert "\nhttps://hpc.example.org/fallow/jobs/7_1?cluster=east\n" in run("notify", store, *SINCE).stdout
