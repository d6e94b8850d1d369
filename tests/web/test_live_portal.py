"""The portal in a real browser, on a real Slurm with MUNGE and monitors, on its own port and behind real nginx."""

import os
import pwd
import shutil
import socket
import subprocess
import time
import zipfile
from contextlib import ExitStack, contextmanager

import pytest
from helpers.monitors import monitoring, until
from helpers.other_users import acting_as, shared_folder
from helpers.portal import certificate, serving
from helpers.slurm_cluster import running_slurm
from helpers.standin.gpus import Gpus
from helpers.support import FULL, refusal, run, run_json

# The test Slurm can run only its own user's jobs. The others submit jobs that are held.
USER, OPERATOR, COORDINATOR = "slurm", "games", "uucp"
PATIENCE_MS = 120_000


def as_user(slurm, user, *command):
    inside = ["nsenter", "-t", (slurm.folder / "run/ns.pid").read_text().strip(), "-n", "setpriv", f"--reuid={user}"]
    inside += [f"--regid={pwd.getpwnam(user).pw_gid}", "--clear-groups"]
    variables = {"PATH": os.environ["PATH"].partition(":")[2], "SLURM_CONF": f"{slurm.folder}/etc/slurm.conf"}
    return subprocess.run(
        [*inside, *command], env=variables, cwd="/", capture_output=True, check=True, text=True
    ).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_nginx(folder, port):
    """With the configuration that Fallow wrote, as it stands but for the file of passwords."""
    if not shutil.which("nginx"):
        pytest.skip("needs nginx: apt-get install nginx-light")
    (folder / "passwords").write_text("".join(f"{name}:{{PLAIN}}{name}-word\n" for name in (USER, OPERATOR)))
    written = (folder / "fallow-nginx.conf").read_text().replace("/etc/nginx/fallow.htpasswd", f"{folder}/passwords")
    places = "".join(
        f"{name}_temp_path {folder}/{name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; user www-data; pid {folder}/nginx.pid; events {{}} http {{ access_log off; {places} server {{"
        f"listen 127.0.0.1:{port} ssl; ssl_certificate {certificate(folder)}; ssl_certificate_key {folder}/key.pem;\n"
        f"{written} }} }}"
    )
    with subprocess.Popen(["nginx", "-e", folder / "nginx.log", "-c", folder / "nginx.conf"]) as nginx:
        try:
            until((folder / "nginx.pid").exists)
            yield
        finally:
            nginx.terminate()


def test_a_user_sees_a_job_turn_idle_and_an_operator_tries_a_change(browser, tmp_path, monkeypatch):
    with ExitStack() as stack:
        slurm, folder = stack.enter_context(running_slurm("FirstJobId=990001")), stack.enter_context(shared_folder())
        monkeypatch.setenv("PATH", f"{slurm.clients()}:{os.environ['PATH']}")
        slurm("sacctmgr", "-i", "add", "user", f"{OPERATOR},{COORDINATOR}", "account=ml")
        slurm("sacctmgr", "-i", "modify", "user", OPERATOR, "set", "AdminLevel=Operator")
        slurm("sacctmgr", "-i", "add", "coordinator", "account=chem", f"names={COORDINATOR}")
        past = [slurm.submit("earlier", "--gres=gpu:a100:2", "-t", "5", script="sleep 1") for _ in range(6)]
        slurm.wait_for(past[-1], ["COMPLETED"])
        run("import", "--since", "1h", "--store", store := tmp_path / "store")
        job_id = slurm.submit("train", "--gres=gpu:a100:1", script="exec sleep 900")
        slurm.wait_for(job_id, ["RUNNING"])
        others = as_user(slurm, OPERATOR, "sbatch", "--parsable", "--hold", "-Jtheirs", "--wrap=true").strip()
        gpus = Gpus(tmp_path / "g1", "resnet18_small", *["empty"] * 3)
        options = "--flush=5s", f"--gres-conf={slurm.folder}/etc/gres.conf"
        stack.enter_context(monitoring(tmp_path, gpus.environment, *options, store=store))
        stack.enter_context(
            monitoring(tmp_path, Gpus(tmp_path / "g2", "empty", "empty").environment, store=store, node="g2")
        )
        until(lambda: len(list(store.rglob("state.json"))) == 2)

        settings = f'[portal]\nuser = "root"\nmunge_socket = "{slurm.folder}/run/munge.sock"\n'
        direct = stack.enter_context(serving(tmp_path, store, "--munge", settings=settings, path=os.environ["PATH"]))
        proxied = f"https://127.0.0.1:{(port := free_port())}/hpc/fallow/"
        behind = (
            "--listen",
            folder / "portal.sock",
            "--user-header",
            "X-Remote-User",
            "--proxy-group",
            "www-data",
            "--url",
            proxied,
        )
        run("serve", store, *behind, "--write-setup", folder)
        stack.enter_context(
            serving(tmp_path, store, *behind, "--munge", settings=settings, path=os.environ["PATH"], name="behind")
        )
        stack.enter_context(running_nginx(folder, port))
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "cert.pem"))

        @contextmanager
        def logged_in(user, address):
            (folder / "config.toml").write_text(f'store = "{store}"\n{settings}url = "{address}"\n')
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("FALLOW_CONFIG", str(folder / "config.toml"))
                run("login")
                with acting_as(pwd.getpwnam(user)):
                    yield

        def visit(user, address):
            with logged_in(user, address):
                link = run("login").stdout.strip()
            password = {"username": user, "password": f"{user}-word"} if address == proxied else None
            # Every request claims to be root's.
            page = browser.new_page(
                ignore_https_errors=True, http_credentials=password, extra_http_headers={"X-Remote-User": "root"}
            )
            stack.callback(page.close)
            page.set_default_timeout(PATIENCE_MS)
            page.goto(link)
            assert page.url == address and user in page.inner_text(".portal-bar")
            return page

        addresses = direct.address, proxied
        users = [visit(USER, address) for address in addresses]
        for page, address in zip(users, addresses, strict=True):
            page.locator("#mine").get_by_role("link", name=job_id).click()
            page.locator("#live").get_by_text("Working").wait_for()
            assert page.url == f"{address}jobs/{job_id}"
            assert [page.request.get(address + path).status for path in (f"jobs/{others}", "whatif")] == [404, 403]
        gpus[0].play("empty")
        stopped = time.monotonic()
        for page in users:
            assert "Its GPU has run nothing for" in page.locator("#why").inner_text()
        print(f"Both pages said that the job was idle after {(seen_s := time.monotonic() - stopped):.0f} s")
        # Only the full run has the machine to itself.
        assert seen_s < 60 or not FULL
        for page in users:
            assert "let go of its GPU memory" in page.locator("#why").inner_text()
            page.reload()
            page.get_by_role("button", name="Close-up of the end").click()
            page.get_by_text("Each step is one sample of 100 ms").wait_for()

        for address in addresses:
            page = visit(OPERATOR, address)
            assert page.locator("#idle tbody tr").all_inner_texts()[0].split()[:2] == ["g1", "0"]
            assert {job_id, USER} <= set(page.locator("#idle a").all_inner_texts())
            page.get_by_role("link", name="What if").click()
            page.get_by_label("Add GPUs").first.fill("a100=4")
            page.get_by_role("button", name="Run").click()
            assert "+4 a100" in page.locator("#compared").inner_text()
            with page.expect_download() as download:
                page.get_by_role("link", name="Download the configuration").click()
            with zipfile.ZipFile(download.value.path()) as archive:
                assert any(name.endswith("slurm-changes.conf") for name in archive.namelist())

            with logged_in(USER, address):
                own, study, now = run_json("jobs"), run_json("job", job_id), run("top", job_id).stdout
                assert "no such job" in refusal("job", others) and run_json("usage")[0]["name"] == USER
            assert {job["job_id"] for job in own} == {*past, job_id} and study["is_running"] and "run nothing" in now
            with logged_in(COORDINATOR, address):
                assert {job["job_id"] for job in run_json("jobs")} == {*past, job_id}
                assert "no such job" in refusal("job", others)
