"""Every route, as each role and as a stranger."""

import io
import zipfile

import pytest
from fastapi import APIRouter
from helpers.other_users import needs_root
from helpers.portal import (
    ANN,
    ANNS_JOB,
    ANNS_LIVE_JOB,
    BOB,
    BOBS_JOB,
    BOBS_LIVE_JOB,
    COORDINATOR,
    OF_ANN,
    OF_BOB,
    OPERATOR,
    REUSED_ID,
    proof,
)

from fallow.report.render.page import script_text
from fallow.web import app
from fallow.web.app import ROUTERS, access_of, make_app

pytestmark = needs_root
IDS = (ANNS_JOB, ANNS_LIVE_JOB, BOBS_JOB, BOBS_LIVE_JOB, REUSED_ID)
OWNERS = [f"user={BOB}", f"user={ANN}", "account=lab-bob", "account=lab-ann"]
LISTS = ["", "limit=1000", "sort=name", "q=bobs", "q=run", f"q={BOBS_JOB}", f"q={REUSED_ID}", "state=PENDING", *OWNERS]
GROUPS = [f"by={key}" for key in ("user", "account", "partition", "qos", "gpu_type", "month")] + OWNERS
USERS, ACCOUNTS = ["", f"name={BOB}", f"name={ANN}"], ["name=lab-bob", "name=lab-ann"]
FORMS = ["form=table", "form=json", "form=csv"]
# Each route's access, and the queries to try. Its path is tried with each of IDS.
ROUTES = {
    "GET /": ("users", [""]),
    "GET /gpus": ("users", ["", "status=idle", "node=g1"]),
    "GET /api/now": ("users", [""]),
    "GET /jobs": ("users", LISTS),
    "GET /api/jobs": ("users", LISTS),
    "GET /jobs.csv": ("users", ["", *OWNERS]),
    "GET /api/jobs.json": ("users", ["", *OWNERS]),
    "GET /jobs/{job_id}": ("users", ["", "run=1"]),
    "GET /job-now": ("users", [f"job_id={own}" for own in IDS]),
    "GET /api/jobs/{job_id}": ("users", ["", "run=1"]),
    "GET /api/jobs/{job_id}/samples": ("users", ["", "run=1", "gpu=GPU-g1-1"]),
    "GET /usage": ("users", GROUPS),
    "GET /usage.csv": ("users", GROUPS[:2]),
    "GET /api/usage": ("users", GROUPS),
    "GET /user": ("users", USERS),
    "GET /api/user": ("users", USERS),
    "GET /account": ("users", ACCOUNTS),
    "GET /api/account": ("users", ACCOUNTS),
    "GET /statement": ("users", OWNERS),
    "GET /cluster": ("users", ["", f"user={BOB}"]),
    "GET /api/cluster": ("users", [""]),
    "GET /report": ("operators", ["", "save=1"]),
    "POST /report": ("operators", [""]),
    "GET /api/report": ("operators", [""]),
    "GET /whatif": ("operators", [""]),
    "POST /whatif": ("operators", [""]),
    "GET /whatif/{task_id}": ("operators", [""]),
    "GET /whatif/{task_id}/files.zip": ("operators", [""]),
    "POST /tasks/{task_id}/cancel": ("operators", [""]),
    "GET /api/whatif": ("operators", [""]),
    "POST /api/whatif": ("operators", [""]),
    "GET /api/whatif/{task_id}": ("operators", [""]),
    "DELETE /api/tasks/{task_id}": ("operators", [""]),
    "GET /munge/link": ("users", [""]),
    "GET /munge/job": ("users", [f"job_id={own}&page=1&form=json" for own in IDS]),
    "GET /munge/jobs": ("users", [*FORMS, *OWNERS]),
    "GET /munge/usage": ("users", [*FORMS, "statements=1", *OWNERS]),
    "GET /munge/top": ("users", [*FORMS, f"job_id={BOBS_LIVE_JOB}", f"user={BOB}"]),
    "GET /sign-in": ("strangers", ["", "code=x"]),
    "POST /sign-out": ("users", [""]),
    "GET /scripts/{name}": ("users", [""]),
    "GET /api/me": ("users", [""]),
    "GET /api/": ("users", [""]),
    "GET /api/openapi.json": ("users", [""]),
}


def walk(served, user):
    """Each route's name, access, address and answer. What an address itself names is taken out of the text."""
    client = served.portal.client(user)
    for route, (access, queries) in ROUTES.items():
        method, path = route.split()
        paths = {path.format(job_id=own, task_id=served.whatif, name="portal.js") for own in IDS}
        for address in (f"{path}?{query}" for path in sorted(paths) for query in queries):
            is_proven = user and path.startswith("/munge/")
            found = client.request(method, address, headers=proof(served.munge, user, address) if is_proven else {})
            yield route, access, address, found


def text_of(found, address):
    text = found.text
    if address.startswith("/munge/job?") and found.status_code == 200:
        text = str(found.json() | {"pages": found.json()["pages"]["job"].replace(script_text("plotly.js"), "")})
    if found.headers.get("content-type") == "application/zip":
        with zipfile.ZipFile(io.BytesIO(found.content)) as archive:
            text = "".join(archive.read(name).decode() for name in archive.namelist())
    # A form shows what was typed into it, and its links keep that.
    for pair in filter(None, address.partition("?")[2].split("&")):
        name, _, value = pair.partition("=")
        text = text.replace(pair, "").replace(f'value="{value}"', "").replace(f"only {name} {value},", "")
    return text + str(found.headers)


def test_every_route_is_walked_with_the_access_that_it_declares():
    routes = {f"{method} {own.path}": own for router in ROUTERS for own in router.routes for method in own.methods}
    assert {name: access_of(route) for name, route in routes.items()} == {name: own[0] for name, own in ROUTES.items()}


def test_a_route_that_declares_no_access_stops_the_server(monkeypatch):
    (router := APIRouter()).get("/new")(lambda: "everything")
    monkeypatch.setattr(app, "ROUTERS", [*ROUTERS, router])
    with pytest.raises(TypeError, match="ForUsers"):
        make_app(None, None)


def test_a_stranger_gets_nothing(served):
    for _, _, address, found in walk(served, None):
        assert found.status_code == 401, address
        assert not [word for word in (*OF_ANN, *OF_BOB, "h100") if word in text_of(found, address)], address
    assert {served.portal.client().get(path).status_code for path in ("nowhere", "docs", "openapi.json")} == {401}


@pytest.mark.parametrize(
    ("user", "own", "hidden"), [(ANN, OF_ANN, OF_BOB), (COORDINATOR, OF_ANN, OF_BOB), (BOB, OF_BOB, OF_ANN)]
)
def test_nobody_finds_anothers_name_job_or_sample(served, user, own, hidden):
    seen, answered = "", set()
    for route, access, address, found in walk(served, user):
        text = text_of(found, address)
        assert (found.status_code == 403) == (access == "operators") and found.status_code < 500, (address, text)
        assert not [word for word in hidden if word in text], (address, text)
        seen += text
        answered |= {route} if found.status_code < 400 else set()
    # The walk reached real data, so it could have found a leak.
    assert [word for word in own if word not in seen] == []
    assert answered == {route for route, (access, _) in ROUTES.items() if access == "users"}


def test_an_operator_sees_everything(served):
    answers = [(address, found) for *_, address, found in walk(served, OPERATOR)]
    assert [address for address, found in answers if found.status_code in (403, 404) or found.status_code >= 500] == []
    seen = "".join(text_of(found, address) for address, found in answers)
    assert [word for word in (*OF_ANN, *OF_BOB) if word not in seen] == []


@pytest.mark.parametrize(
    "address", ["jobs/{}", "api/jobs/{}", "api/jobs/{}/samples", "jobs/{}?run=7", "job-now?job_id={}", "api/jobs?q={}"]
)
@pytest.mark.parametrize("job_id", [BOBS_JOB, BOBS_LIVE_JOB])
def test_anothers_job_looks_like_one_that_does_not_exist(served, address, job_id):
    theirs, none = (served.portal.client(ANN).get(address.format(own)) for own in (job_id, "9990009"))
    assert (theirs.status_code, theirs.text.replace(job_id, "9990009")) == (none.status_code, none.text)


@pytest.mark.parametrize(
    ("page", "name"), [("user?name=", BOB), ("account?name=", "lab-bob"), ("statement?user=", BOB)]
)
def test_another_user_looks_like_one_who_does_not_exist(served, page, name):
    theirs, none = (served.portal.client(ANN).get(page + own) for own in (name, "nobody-at-all"))
    assert (theirs.status_code, theirs.text) == (404, none.text)


def test_others_gpus_have_a_status_but_no_names(served):
    gpus = served.portal.client(ANN).get("api/now").json()["gpus"][:4]
    assert [(gpu["status"], gpu["job_ids"], gpu["users"], gpu["memory_used_mib"]) for gpu in gpus] == [
        ("idle", [ANNS_LIVE_JOB], [ANN], 12345),
        ("idle", [], [], None),
        ("idle", [ANNS_LIVE_JOB], [ANN], None),
        ("free", [], [], None),
    ]


def test_a_member_gets_no_statement_that_would_pass_for_the_accounts(served):
    assert served.portal.client(ANN).get("statement?account=lab-ann").status_code == 404
    assert "only the account’s jobs that you may see" in served.portal.client(ANN).get("account?name=lab-ann").text
    assert "Statement for lab-ann" in served.portal.client(COORDINATOR).get("statement?account=lab-ann").text
