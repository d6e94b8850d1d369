"""The pages in a real browser."""

import re
import subprocess
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import pytest
from helpers.launches import launch, prepare
from helpers.monitors import FALLOW, JOB, until
from helpers.priced_log import CONF, site_log
from helpers.standin.gpus import Gpus
from helpers.standin.stores import fill, gpu, recording
from helpers.support import CAPTURES, CENTRE, FULL, HOUR, T0, run, sacct_row, write_sacct
from msgspec import structs

from fallow import ReclaimOptions, reclaim_mpi, write_mpi_page
from fallow.pricing.ledger import read_ledger, write_ledger

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 740}
MARKUP = "<img/src=x/onerror=document.title='ran'></script><b>bold</b>"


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
        assert page.locator(".chart").count() == page.locator(".chart:has(.trace path, .hm image)").count()
        # A template's tag at the end of a line swallows the space between two sentences.
        assert not re.findall(r"\w*[a-z]\.(?:[A-Z][a-z]|\d+ [a-z])\w*", " ".join(page.locator("p").all_text_contents()))
        return page

    yield open_page
    assert trouble == []


@pytest.fixture
def demo(demo_study):
    return demo_study[1]


def unfolded(page):
    page.evaluate("document.querySelectorAll('.chapter').forEach(chapter => chapter.open = true)")
    return page


def bottom(element):
    return element.bounding_box()["y"] + element.bounding_box()["height"]


def test_the_first_screen_says_what_is_wasted_what_to_do_and_how_sure_that_is(demo, visit):
    page = visit(demo, LAPTOP)
    assert "generated" in page.locator(".banner").first.inner_text()
    assert page.locator("#answers .figure").count() == 3 and bottom(page.locator("#plan")) < LAPTOP["height"]
    plan = page.locator("#plan").inner_text()
    assert 1 <= page.locator("#plan li").count() <= 3
    assert re.search(r"(?s)\d+% more work.*more GPUs.*USD.*replays gave \+\d+% to \+\d+%\. The replay matches", plan)
    assert "mean wait" not in plan and len(page.inner_text("main").split()) < 1000


def test_links_open_what_they_lead_to(demo, visit):
    page = visit(demo, LAPTOP)
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert page.locator("#findings a[href^='#step-']").count() > 0 and not page.locator("#fit").is_visible()
    page.get_by_role("navigation").get_by_text("Replays").click()
    assert (
        page.locator("#fit").is_visible() and page.locator("#fit-chart .main-svg").first.bounding_box()["width"] > 900
    )


def test_the_report_prints_whole(demo, visit):
    page = visit(demo, LAPTOP)
    assert 6 < page.pdf(format="A4").count(b"/Type /Page\n") < 16
    assert not page.locator("#fit").is_visible()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_demo_unfolds_within_the_screen(viewport, demo, visit):
    page = visit(demo, viewport)
    assert all(bottom(figure) < viewport["height"] for figure in page.locator("#answers .figure").all())
    unfolded(page)
    assert (
        page.locator(".chart").count() == 7
        and page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    )
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)")
    for bar in ("#hours", "#work"):
        shares = [float(share.strip("<%")) for share in page.locator(f"{bar} .legend b").all_inner_texts()]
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


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_longest_statement_prints_on_one_page_and_keeps_names_as_text(viewport, visit, tmp_path):
    rows = [
        sacct_row(nth, nth * HOUR, User=f"{MARKUP}{nth % 12}", Account=f"lab{nth % 11}", State="FAILED")
        | {"AllocTRES": "billing=8,cpu=1,gres/gpu=1,node=1"}
        for nth in range(200)
    ]
    rows.append(sacct_row(999, Start="soon"))
    tree = ["Account|User|ParentName", *(f"lab{nth}||all" for nth in range(11))]
    (tmp_path / "tree").write_text("\n".join(tree))
    log = write_sacct(tmp_path / "log", rows)
    run("usage", log, "--slurm-config", tmp_path / "tree", "--since", T0 + 110 * HOUR, "--out", tmp_path / "out")
    page = visit(tmp_path / "out/all.html", viewport)
    assert page.title() != "ran" and page.locator("main img, main th b").count() == 0
    assert page.get_by_text(MARKUP).count() == 7 + 5
    assert [page.pdf(format=paper).count(b"/Type /Page\n") for paper in ("A4", "Letter")] == [1, 1]


def test_a_cluster_with_reservations_and_preemption_shows_both(visit, tmp_path):
    run("report", CAPTURES / "busy-site/busy-site.zip", "--out", tmp_path / "r.html")
    text = unfolded(visit(tmp_path / "r.html", PHONE)).locator("main").inner_text()
    assert "Reserved" in text and "Preemptible work" in text


def test_a_log_without_times_still_opens(visit, tmp_path):
    run("report", CAPTURES / "slurm-24.11/sacct-default.txt", "--out", tmp_path / "r.html")
    assert "How jobs ended" in unfolded(visit(tmp_path / "r.html", LAPTOP)).locator("#outcomes").inner_text()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_watched_commands_page_zooms_together_and_keeps_text_as_text(viewport, watched, visit):
    page = visit(watched, viewport)
    assert MARKUP.replace("'", "'\"'\"'") in page.locator("header code").inner_text() and page.title() != "ran"
    assert page.locator("#gpus tbody tr").count() == 2 and page.locator(".chart").count() == 4
    assert "Busy, but almost no SMs work" in page.locator("#findings").inner_text()
    chart = page.locator("#gpu0")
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


def drawn(page, chart="gpu0"):
    """The outline of the last series' band, and the steps of its mean, with times in seconds."""
    return page.evaluate(
        "id => ({band: window[id].data.at(-2).y, mean: window[id].data.at(-1).y,"
        " at: window[id].data.at(-1).x.map(x => x * trace.unitMs / 1000)})",
        chart,
    )


def test_a_long_jobs_page_is_small_keeps_peaks_and_zooms_to_single_samples(visit, tmp_path):
    """Every 10 minutes it stalls for 3.3 s. One sample of one GPU stands far above the rest."""
    hours, random = 7 * 24 if FULL else 3, np.random.default_rng(0)
    for hour in range(0, hours, 3):
        level = np.where(np.arange(108_000) % 6000 < 33, 4.0, 50)
        series = [level + random.integers(-2, 3, len(level)) for _ in range(8)]
        series[0][71_234] = 97 if hour == hours // 6 * 3 else 50
        links = {f"{link}_{way}_mib_s": 900 - series[1] for link in ("pcie", "nvlink") for way in ("tx", "rx")}
        found = recording(1, hour * HOUR, 3 * HOUR, [gpu(sm, **links) for sm in series], job_start_s=0, user=MARKUP)
        fill(tmp_path / "store", found)
    row = sacct_row(1, run=hours * HOUR, gpus=8, TimelimitRaw=hours * 70, JobName=MARKUP, User=MARKUP)
    run("import", write_sacct(tmp_path / "log", [row]), "--store", tmp_path / "store")
    run("job", 1, tmp_path / "store", "--out", path := tmp_path / "job.html")
    assert path.stat().st_size < 15e6
    assert MARKUP in visit(path, PHONE).locator("h1").inner_text()
    page = visit(path, LAPTOP)
    assert page.title() != "ran" and page.locator("main img, header b").count() == 0
    assert page.locator("section").last.locator("pre").inner_text().startswith("#SBATCH")
    whole = drawn(page)
    assert (min(filter(None, whole["band"])), max(filter(None, whole["band"]))) == (2, 97)
    assert len(whole["mean"]) < 3000 and max(filter(None, whole["mean"])) < 55
    for _ in range(2):
        page.get_by_text("Next stall").click()
    until(lambda: "one sample of 100 ms" in page.locator("#grain").inner_text())
    close = drawn(page)
    stalled = [at for at, level in zip(close["at"][::2], close["mean"][::2], strict=True) if level < 10]
    assert [at % 600 for at in stalled] == pytest.approx([tick / 10 for tick in range(33)], abs=1e-3)
    page.get_by_text("Links").click()
    until(lambda: page.evaluate("gpu0.data.at(-1).name") == "NVLink")
    page.get_by_text("Whole run").click()
    until(lambda: "the mean of" in page.locator("#grain").inner_text())


def test_the_rationale_draws_its_charts_and_keeps_names_as_text(tmp_path, visit):
    (tmp_path / "conf").write_text(CONF)
    log = write_sacct(tmp_path / "log", [row | {"Account": MARKUP} for row in site_log((0.8, 0.3, 0.6))])
    run("price", log, "--cluster", tmp_path / "conf", "--out", tmp_path / "price.html")
    page = visit(tmp_path / "price.html", PHONE)
    assert page.locator(".chart").count() == 3 and MARKUP in page.locator("#pricing").inner_text()


def sheets(page):
    return page.pdf(format="A4", margin=dict.fromkeys(("top", "right", "bottom", "left"), "1cm")).count(
        b"/Type /Page\n"
    )


def test_the_price_page_shows_every_type_and_a_year_of_history_on_three_sheets(tmp_path, visit):
    ledger, (entry,) = tmp_path / "rates.json", read_ledger(CAPTURES / "format-1/rates.json")
    months = [datetime(2025, month, 1, tzinfo=UTC) for month in range(1, 13)]
    write_ledger(ledger, [structs.replace(entry, since=since, until=until) for since, until in pairwise(months)])
    run("price", *CENTRE, "--ledger", ledger, "--out", tmp_path / "price.html")
    visit(tmp_path / "price.html", PHONE)
    page = visit(tmp_path / "price.html", LAPTOP)
    assert page.locator("#history tbody tr").count() == 11 and "30 SU, 80% full" in page.inner_text("#history")
    assert page.locator("#duty-chart .legendtext").all_text_contents() == ["a100", "h100", "CPU nodes"]
    assert page.locator("#outlook tbody th").all_inner_texts() == ["a100", "h100", "CPU nodes"] and sheets(page) <= 3


def test_the_capacity_page_answers_on_its_first_screen_and_prints_on_three_sheets(tmp_path, visit):
    name = "<b>b200</b>"
    options = ("--growth-pct", 10, "--new-type", f"{name},speedup=2", "--gpu-cost", f"h100=30000,{name}=90000")
    run("capacity", *CENTRE, "--until", "2026-01-22", *options, "--out", tmp_path / "c.html")
    visit(tmp_path / "c.html", PHONE)
    page = visit(tmp_path / "c.html", LAPTOP)
    assert re.search(r"(?s)Buy \d+ h100 GPUs.*now.*USD.*Buy no a100.*costs nothing", page.inner_text("#answers"))
    assert bottom(page.locator("#types table")) < LAPTOP["height"] and name in page.inner_text("#purchases")
    assert page.locator(".chart").count() == 3 and sheets(page) <= 3


def test_an_mpi_profiles_page_draws_its_heat_map_and_keeps_text_as_text(visit, tmp_path, tmp_path_factory):
    prepare(tmp_path_factory.mktemp("mpi"))
    words = launch("mpich", "cases", "late", "allreduce", 1, 20, 9000, MARKUP)
    (tmp_path / "tasks").write_text(f"true # {MARKUP}")
    write_mpi_page(reclaim_mpi(words, ReclaimOptions(tasks=tmp_path / "tasks")), tmp_path / "mpi.html")
    for viewport in (LAPTOP, PHONE):
        page = visit(tmp_path / "mpi.html", viewport)
        assert page.locator("#heat-map .hm image").count() == 1
        assert "<b>bold</b>" in page.locator("#guests").inner_text()
        assert page.title() != "ran"
