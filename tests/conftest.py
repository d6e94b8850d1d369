import os
import shutil

import pytest
from helpers.slurm_cluster import running_slurm
from helpers.support import FULL
from hypothesis import settings
from playwright.sync_api import sync_playwright

LIGHT_FOLDERS = ("capacity", "cli", "faults", "formats", "pack", "pricing", "probes", "replay", "system")
LIGHT = [
    f"test_{name}" for name in "store taking_back several_clusters notify periods submit_module safe_changes".split()
]
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300 if FULL else 25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_settings_from_this_machine(tmp_path_factory):
    empty = tmp_path_factory.mktemp("settings") / "config.toml"
    empty.touch()
    os.environ.update(FALLOW_CONFIG=str(empty), TZ="UTC")


@pytest.fixture(scope="session")
def plain_slurm():
    """For tests that need no settings of their own. `command` runs Fallow inside it."""
    with running_slurm() as cluster:
        cluster.command = cluster.fallow()
        yield cluster


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs a browser: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A monitor sees every job on this machine, so tests that start either take turns. Two more lanes run beside them:
    one of heavy tests, and one of those that mostly wait or use one core.
    """
    items[:] = [item for item in items if FULL or not item.get_closest_marker("full")]
    for item in items:
        is_live = item.path.name.startswith("test_live_")
        runs_jobs = is_live or item.path.parent.name == "monitor"
        is_light = not is_live and (item.path.parent.name in LIGHT_FOLDERS or item.path.stem in LIGHT)
        item.add_marker(pytest.mark.xdist_group("light" if is_light else "jobs" if runs_jobs else "heavy"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure, unless it is for a missing GPU."""
    report = yield
    if report.skipped and os.environ.get("FALLOW_TEST_NO_SKIPS") == "1" and "no GPU" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"skipped where no test may skip: {report.longrepr}"
    return report
