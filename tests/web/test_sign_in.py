"""Forged headers, reused links, cross-site requests, and secrets on a network."""

import grp
import os
import pwd
import shutil
import socket
import ssl
import subprocess
import tempfile
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import pytest
from helpers.other_users import acting_as, mode, needs_root, shared_folder
from helpers.portal import (
    ANN,
    ANNS_JOB,
    BOB,
    BOBS_JOB,
    OPERATOR,
    certificate,
    proof,
    ready,
    running_munge,
    serving,
    small_store,
)
from helpers.support import refusal, run, run_json

from fallow import Filter
from fallow.cli.common.portal import filter_values
from fallow.web.tickets import Tickets


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def own(store):
    with serving(store.parent, store, name="own") as portal:
        ready(portal.owner())
        yield portal


@pytest.fixture(scope="module")
def site(store):
    """A portal with MUNGE on a port, and the settings that its users have."""
    with tempfile.TemporaryDirectory(prefix="portal-") as name:
        (folder := Path(name)).chmod(0o755)
        with running_munge(folder) as munge:
            settings = f'[portal]\nmunge_socket = "{munge}"\nuser = "{pwd.getpwuid(os.getuid()).pw_name}"\n'
            (folder / "unmunge").symlink_to(shutil.which("unmunge"))
            with serving(store.parent, store, "--munge", settings=settings, path=folder, name="site") as portal:
                (folder / "config.toml").write_text(f'store = "{store}"\n{settings}url = "{portal.address}"\n')
                portal.munge, portal.settings = munge, folder / "config.toml"
                yield portal


def ask(portal, user, request):
    return portal.client().get(request, headers=proof(portal.munge, user, request))


def test_the_secret_link_becomes_a_cookie_that_scripts_cannot_read(own):
    client = own.client()
    assert client.get("").status_code == client.get("?token=wrong").status_code == 401
    found = client.get(own.links[0])
    assert (found.status_code, found.headers["location"]) == (303, "./")
    assert (
        "HttpOnly" in found.headers["set-cookie"] and own.links[0].partition("=")[2] not in found.headers["set-cookie"]
    )
    assert client.get("api/me").json()["role"] == "operator"
    cookies = dict(client.cookies)
    client.post("sign-out")
    assert own.client(cookies=cookies).get("api/me").status_code == 401


@pytest.mark.parametrize(
    "name", ["X-Remote-User", "Remote-User", "X-Forwarded-User", "X-Forwarded-For", "Authorization"]
)
def test_a_port_believes_no_header(own, name):
    assert own.client().get("api/jobs", headers={name: "root"}).status_code == 401


@pytest.mark.parametrize("names", [[], [""], ["(null)"], [ANN, OPERATOR], [f"{ANN}, {OPERATOR}"]])
def test_a_proxy_must_name_exactly_one_user(served, names):
    found = served.portal.client().get("api/me", headers=[("X-Remote-User", name) for name in names])
    assert found.status_code == 401


def test_a_proxys_header_does_not_open_the_commands_routes(served):
    assert served.portal.client(OPERATOR).get("munge/jobs").status_code == 401


@needs_root
def test_only_the_proxys_group_can_open_the_socket(store):
    proxy = pwd.getpwnam("www-data")
    with shared_folder() as folder:
        options = "--listen", folder / "s.sock", "--user-header", "X-Remote-User", "--proxy-group", "www-data"
        with serving(store.parent, store, *options, name="group") as portal:
            assert mode(folder / "s.sock") == 0o660 and not portal.links
            assert (folder / "s.sock").stat().st_gid == grp.getgrnam("www-data").gr_gid
            for user, opens in ((pwd.getpwnam(ANN), False), (proxy, True)):
                with socket.socket(socket.AF_UNIX) as probe, acting_as(user):
                    assert (probe.connect_ex(portal.address) == 0) == opens
        assert not (folder / "s.sock").exists()


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {"Origin": "https://evil.example"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:1", "X-Forwarded-Host": "127.0.0.1:1"}, 403),
        ("POST", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors", "Sec-Fetch-Dest": "script"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "iframe"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Sec-Fetch-Site": "same-origin"}, 400),
    ],
)
def test_another_site_may_only_link_to_a_page(own, method, headers, status):
    found = own.owner().request(method, "whatif", headers=headers)
    assert found.status_code == status and "frame-ancestors 'none'" in found.headers["content-security-policy"]


@needs_root
def test_a_sign_in_link_works_once(site):
    code, first, second = ask(site, ANN, "/munge/link?").json()["output"], site.client(), site.client()
    assert site.client().get(f"api/me?token={code}").status_code == 401 and not site.links
    assert first.get(f"sign-in?code={code}&job={ANNS_JOB}").headers["location"] == f"./jobs/{ANNS_JOB}"
    assert first.get("api/me").json() == {"user": ANN, "role": "user", "accounts": [], "clusters": [None]}
    assert second.get(f"sign-in?code={code}").status_code == second.get("api/me").status_code == 401
    # Whoever has only a session cannot prolong it.
    assert first.get("munge/link").status_code == 401


@needs_root
def test_a_credential_is_good_once_and_for_one_request(site, tmp_path):
    headers, client = proof(site.munge, ANN, "/munge/link?"), site.client()
    assert [client.get("munge/link?", headers=headers).status_code for _ in range(2)] == [200, 401]
    assert client.get("munge/link?", headers=proof(site.munge, ANN, "/munge/top?")).status_code == 401
    plain = subprocess.run(["munge", "-n", f"--socket={site.munge}"], capture_output=True, text=True).stdout.strip()
    assert client.get("munge/link", headers={"Authorization": f"Munge {plain}"}).status_code == 401
    with tempfile.TemporaryDirectory(prefix="munge-") as name, running_munge(Path(name)) as another_key:
        assert client.get("munge/link?", headers=proof(another_key, OPERATOR, "/munge/link?")).status_code == 401


def test_tickets_expire_and_one_users_many_push_out_no_others():
    now = [0]
    tickets = Tickets(300, lambda: now[0])
    anns, bobs = tickets.issue(ANN), [tickets.issue(BOB) for _ in range(50)]
    assert [tickets.user_of(own) for own in (anns, bobs[0], bobs[-1], None, "")] == [ANN, None, BOB, None, None]
    now[0] = 300
    assert tickets.user_of(anns) is None


@needs_root
def test_commands_ask_the_portal_when_the_store_is_closed(site, store, monkeypatch):
    monkeypatch.setenv("FALLOW_CONFIG", str(site.settings))
    commands = [
        ("job", ANNS_JOB),
        ("jobs", "--sort=submit", "--user", ANN),
        ("usage", "--user", ANN),
        ("top", "--store", store),
    ]
    direct = [run_json(*words) for words in commands[:3]]
    (
        run(*commands[0], "--against", ANNS_JOB),
        run("login"),
        run(*commands[3]),
        ready(site.client(cookies=signed_in(site))),
    )
    with shared_folder() as folder:
        monkeypatch.setenv("FALLOW_CONFIG", str(site.settings))
        folder.chmod(0o777)
        with acting_as(pwd.getpwnam(ANN)):
            study, jobs, usage, now = (run_json(*words) for words in commands)
            everyone, text = run_json("jobs"), run("job", ANNS_JOB, "--out", "job.html").stdout
            refused, link = refusal("job", BOBS_JOB), run("login", ANNS_JOB).stdout.strip()
            compared = run_json("job", ANNS_JOB, "--against", ANNS_JOB)
            assert "no such job" in refusal("job", ANNS_JOB, "--against", BOBS_JOB)
        assert "Plotly" in (folder / "job.html").read_text() and compared["findings"][0]["status"] == "both"
    assert study["findings"] == direct[0]["findings"] != [] and study["job"] == direct[0]["job"]
    assert jobs == direct[1] and usage[0]["gpu_hours"] == pytest.approx(direct[2][0]["gpu_hours"])
    assert {job["user"] for job in everyone} == {ANN} and everyone[0]["job_id"] == ANNS_JOB
    assert "Starved" in text and "no such job" in refused and now["of"] == "cluster"
    assert f"Job {ANNS_JOB}" in site.client(follow_redirects=True).get(link).text


def test_a_month_in_another_zone_is_sent_as_its_dates():
    berlin = ZoneInfo("Europe/Berlin")
    march = Filter(datetime(2026, 3, 1, tzinfo=berlin), datetime(2026, 4, 1, tzinfo=berlin))
    assert filter_values(march, berlin) == {"since": "2026-03-01", "until": "2026-04-01", "cluster": None}
    assert filter_values(march)["since"] == "2026-02-28T23:00:00+00:00"


def signed_in(site):
    (client := site.client()).get(f"sign-in?code={ask(site, ANN, '/munge/link?').json()['output']}")
    return client.cookies


def test_a_command_goes_on_without_a_portal_that_does_not_answer(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text(
        f'store = "gone"\n[portal]\nurl = "http://127.0.0.1:1/"\nmunge_socket = "{tmp_path}/none"'
    )
    monkeypatch.setenv("FALLOW_CONFIG", str(tmp_path / "config.toml"))
    message = refusal("jobs")
    assert "The portal could not be used" in message and "not a Fallow store" in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--listen", "0.0.0.0:0"], "in the clear"),
        (["--url", "http://login.example.org/fallow"], "in the clear"),
        (["--user-header", "X-Remote-User"], "need a Unix socket"),
        (["--listen", "nonsense"], "--listen takes"),
        (["--tls-cert", "absent.pem"], "cannot use the certificate"),
        (["--demo"], "no store"),
    ],
)
def test_unsafe_or_wrong_options_are_refused(store, options, cause):
    assert cause in refusal("serve", store, *options)


def test_the_settings_take_no_plain_address_on_a_network(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('[portal]\nurl = "http://login.example.org/"')
    monkeypatch.setenv("FALLOW_CONFIG", str(tmp_path / "config.toml"))
    assert "in the clear" in refusal("login")


def test_with_tls_the_cookie_is_for_https_alone(store, tmp_path):
    with serving(
        tmp_path, store, "--tls-cert", (cert := certificate(tmp_path)), "--tls-key", tmp_path / "key.pem"
    ) as portal:
        found = httpx.get(portal.links[0], verify=ssl.create_default_context(cafile=cert), trust_env=False, timeout=60)
    assert portal.links[0].startswith("https:") and "Secure" in found.headers["set-cookie"]


def test_a_cache_that_others_can_open_is_refused(store, tmp_path):
    (tmp_path / "portal").mkdir(0o755)
    assert "mode 700" in refusal("serve", store, "--listen=0", "--cache", tmp_path)
