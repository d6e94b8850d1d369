"""The page in a real browser."""

import shutil
import subprocess

import pytest
from monitors import FALLOW, JOB, until
from playwright.sync_api import sync_playwright
from standin.gpus import Gpus
from support import CAPTURES, HOUR, run, sacct_row, write_sacct

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 740}
MARKUP = "<img/src=x/onerror=document.title='ran'></script><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs a browser: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it logs anything, asks for anything or is wider than the screen."""
    trouble = []

    def open_page(path, viewport):
        page = browser.new_page(viewport=viewport)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri(), wait_until="networkidle")
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert page.locator(".chart").count() == page.locator(".chart:has(.trace path)").count()
        return page

    yield open_page
    assert trouble == []


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "demo.html"
    run("demo", "--out", path)
    return path


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_demo_answers_on_its_first_screen(viewport, demo, visit):
    page = visit(demo, viewport)
    assert "generated" in page.locator(".banner").first.inner_text()
    figures = page.locator("#answers .figure").all()
    assert len(figures) == 3 and all(
        f.bounding_box()["y"] + f.bounding_box()["height"] < viewport["height"] for f in figures
    )
    sections = [
        "answers",
        "hours",
        "use",
        "idle",
        "waits",
        "limits",
        "outcomes",
        "owners",
        "policies",
        "fit",
        "left-out",
    ]
    assert [section.get_attribute("id") for section in page.locator("section").all()] == sections
    assert page.locator(".chart").count() == 5
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)")
    shares = [float(share.strip("<%")) for share in page.locator(".legend b").all_inner_texts()]
    assert sum(shares) == pytest.approx(100, abs=2)


def test_names_stay_text_and_warnings_come_first(visit, tmp_path):
    names = {"User": MARKUP, "Account": MARKUP, "Partition": MARKUP, "JobName": MARKUP}
    rows = [sacct_row(1, **names), sacct_row(2, HOUR, gpus=9, **names), sacct_row(3, Start="<b>soon</b>")]
    log = write_sacct(tmp_path / "<i>log", rows)
    run("report", log, "--nodes", 1, "--gpus-per-node", 4, "--out", tmp_path / "r.html")
    page = visit(tmp_path / "r.html", PHONE)
    assert page.title() != "ran" and page.locator("main img, main th b, .warnings b, header i").count() == 0
    assert page.get_by_text(MARKUP, exact=True).count() == 3
    assert "can never fit" in page.locator(".warnings").inner_text()
    assert page.locator(".warnings").bounding_box()["y"] < page.locator("#answers").bounding_box()["y"]


def test_a_log_without_times_still_opens(visit, tmp_path):
    run("report", CAPTURES / "slurm-24.11/sacct-default.txt", "--out", tmp_path / "r.html")
    assert "How jobs ended" in visit(tmp_path / "r.html", LAPTOP).locator("#outcomes").inner_text()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_watched_commands_page_zooms_together_and_keeps_text_as_text(viewport, watched, visit):
    page = visit(watched, viewport)
    assert MARKUP.replace("'", "'\"'\"'") in page.locator("header code").inner_text() and page.title() != "ran"
    assert page.locator("#gpus tbody tr").count() == 2 and page.locator(".chart").count() == 8
    assert "Busy, but almost no SMs work" in page.locator("#findings").inner_text()
    chart = page.locator("#gpu0-activity")
    chart.scroll_into_view_if_needed()
    chart.drag_to(chart, source_position={"x": 120, "y": 90}, target_position={"x": 200, "y": 90}, steps=5, force=True)
    until(lambda: page.evaluate("document.getElementById('host-cpu').layout.xaxis.range[0]") > 0)
    assert (
        len(set(page.evaluate("[...document.querySelectorAll('.chart')].map(c => String(c.layout.xaxis.range))"))) == 1
    )


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    gpus = Gpus(folder / "n", "one_block", "exchange")
    command = [*FALLOW, "watch", "--out", folder / "page.html", "--", "env", f"TEXT={MARKUP}", *JOB, "6", "0", "1"]
    subprocess.run(command, env=gpus.environment, check=True)
    return folder / "page.html"
