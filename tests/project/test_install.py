"""Installing as people do. Each case compiles the engine, so only `make test-full` runs the matrix."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from helpers.launches import MPIS, PROGRAMS, SETTINGS
from helpers.standin.gpus import HERE, Gpus
from helpers.support import FULL, ROOT

NOBODY = 65534
SEARCHED = f"{os.environ.get('FALLOW_TEST_PYTHONS', '')}:/usr/local/bin:/usr/bin"


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def archived(checkout, folder):
    run(sys.executable, "-c", f"import setuptools.build_meta as b; b.build_sdist({str(folder)!r})", cwd=checkout)
    return next(folder.glob("fallow-*.tar.gz"))


@pytest.fixture(scope="module")
def shelf():
    """A folder that every user can read, with a repository of the working tree's files."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        for file in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
            if not file.startswith(("tests/", "bench/")) and (ROOT / file).exists():
                (folder / "repository" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / file, folder / "repository" / file)
        git = "git", "-C", folder / "repository", "-c", "user.name=test", "-c", "user.email=test@localhost"
        for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
            run(*git, *words)
        yield folder


@pytest.fixture(scope="module")
def archive(shelf):
    return archived(shutil.copytree(shelf / "repository", shelf / "unpacked"), shelf)


@pytest.fixture(scope="module", params=["3.11", "3.13"])
def python(request, shelf):
    """An interpreter, and the wheelhouse that docs/install.md makes with it."""
    if os.geteuid():
        pytest.skip("needs root, to become another user: sudo make test-full")
    if not (found := shutil.which(f"python{request.param}", path=SEARCHED)):
        pytest.skip(f"needs a python{request.param} that all users can run; name its folder in FALLOW_TEST_PYTHONS")
    builder, wheelhouse = shelf / f"builder-{request.param}", shelf / f"wheelhouse-{request.param}"
    checkout = shutil.copytree(shelf / "repository", shelf / f"checkout-{request.param}")
    run(found, "-m", "venv", builder)
    wheel = builder / "bin/pip", "wheel", "--wheel-dir", wheelhouse, "--constraint", "requirements.lock"
    run(*wheel, ".", "setuptools", "Cython", cwd=checkout)
    return found, wheelhouse


if FULL:

    def test_the_source_archive_has_every_source(archive, shelf):
        with tarfile.open(archive) as opened:
            packed = {name.partition("/")[2] for name in opened.getnames()}
        assert set(run("git", "ls-files", "src", cwd=shelf / "repository").splitlines()) - packed == set()

    @pytest.mark.parametrize("origin", ["wheel", "archive", "git"])
    def test_it_works_for_a_user_without_root_from_read_only_files(python, origin, archive, shelf):
        interpreter, wheelhouse = python
        home = Path(tempfile.mkdtemp(dir=shelf))
        shutil.copytree(shelf / "repository", home / "repository")
        for file in (HERE / "job.py", HERE / "gpus.py", PROGRAMS / "script.c"):
            shutil.copy(file, home)
        gpus = Gpus(home / "gpus", "gpt2_train")
        run("chown", "-R", f"{NOBODY}:{NOBODY}", home)
        variables = {"HOME": str(home), "PATH": f"{home}/env/bin:/usr/bin:/bin", "PIP_CONFIG_FILE": os.devnull}

        def as_user(*words):
            return run(*words, user=NOBODY, group=NOBODY, extra_groups=[], cwd=home, env=variables)

        def summary(*words):
            as_user("timeout", "-k5", 120, "fallow", *words)
            return json.loads((home / "summary.json").read_text())

        source = {
            "wheel": next(wheelhouse.glob("fallow-*")),
            "archive": archive,
            "git": f"git+file://{home}/repository",
        }
        as_user(interpreter, "-m", "venv", "env")
        as_user("pip", "install", "--no-index", "--find-links", wheelhouse, source[origin])
        shutil.rmtree(home / "repository")
        # Root's, so that the user cannot make them writable again.
        run("chown", "-hR", "0:0", home / "env")
        run("chmod", "-R", "a-w", home / "env")
        variables |= gpus.variables | SETTINGS

        as_user("fallow", "demo", "--out", "demo.html")
        assert "generated" in (home / "demo.html").read_text().lower()
        watched = summary("watch", "--summary", "summary.json", "--", "python", "job.py", 2, 0)
        assert watched["gpus"][0]["busy_pct"] > 50
        for mpi in MPIS:
            as_user(f"mpicc.{mpi}", "script.c", "-o", "script")
            profile = summary("mpi", "profile", "--summary", "summary.json", "--", f"mpirun.{mpi}", "-n", 2, "./script")
            assert {row["call"]: row["calls"] for row in profile["by_call"]}["MPI_Barrier"] == 6
