"""The portal's pages in a real browser."""

import re
from contextlib import contextmanager

import pytest
from helpers.portal import ANN, ANNS_JOB, ANNS_LIVE_JOB, ready, serving
from helpers.support import FULL

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 740}


@pytest.fixture(scope="module")
def portal(served):
    """The small site on a port, which a browser needs."""
    with serving(served.folder, served.folder / "store", path=served.folder / "bin", name="port") as found:
        # Even the first request, which waits for the index, finds names in it.
        assert len(ready(found.owner(), f"api/jobs?user={ANN}&state=COMPLETED").json()) == 82
        yield found


@contextmanager
def signed_in(browser, link, viewport=LAPTOP):
    """Fails if the page logs anything, or asks for anything from elsewhere."""
    trouble, root, page = [], link.partition("?")[0], browser.new_page(viewport=viewport)
    page.set_default_timeout(90_000)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda request: request.url.startswith(root) or trouble.append(request.url))
    page.goto(link)
    assert page.url == root
    yield page
    page.close()
    assert trouble == []


def check(page, viewport):
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], page.url
    page.wait_for_function("() => [...document.querySelectorAll('.chart')].every(chart => chart.querySelector('svg'))")
    assert page.title() != "ran" and not page.locator("main img").count(), page.url
    assert not page.locator("input:not([type=hidden], label *), select:not(label *), [onclick]").count(), page.url
    assert not re.findall(r"\w*[a-z]\.(?:[A-Z][a-z]|\d+ [a-z])\w*", " ".join(page.locator("p").all_text_contents()))


@pytest.mark.parametrize(
    "viewport", [PHONE, LAPTOP] if FULL else [PHONE], ids=["phone", "laptop"] if FULL else ["phone"]
)
def test_every_page_fits_loads_nothing_else_and_keeps_names_as_text(portal, browser, viewport):
    paths = [
        "",
        "gpus?node=g1",
        "jobs?sort=submit",
        f"jobs/{ANNS_JOB}",
        f"jobs/{ANNS_LIVE_JOB}",
        f"user?name={ANN}",
        "user",
    ]
    paths += ["account?name=lab-ann", "usage?by=account", f"statement?user={ANN}", "cluster", "whatif"]
    with signed_in(browser, portal.links[0], viewport) as page:
        for path in paths:
            assert page.goto(portal.address + path).status == 200
            check(page, viewport)


def test_a_job_is_found_and_zoomed_by_keyboard_and_the_zoom_can_be_sent(portal, browser):
    with signed_in(browser, portal.links[0]) as page:

        def press_on(name):
            for _ in range(80):
                page.keyboard.press("Tab")
                if page.evaluate("document.activeElement.name || document.activeElement.textContent") == name:
                    return
            raise AssertionError(f"Tab never reaches {name}")

        for name, typed in (("Jobs", ""), ("q", "onerror"), (ANNS_JOB, "")):
            press_on(name)
            page.keyboard.type(typed)
            with page.expect_navigation():
                page.keyboard.press("Enter")
        press_on("Zoom in")
        for _ in range(2):
            page.keyboard.press("Enter")
        page.get_by_text("Each step is one sample of 100 ms").wait_for()
        sent = page.url
        page.goto(portal.address)
        page.goto(sent)
        page.get_by_text("Each step is one sample of 100 ms").wait_for()
        drawn = page.evaluate("[gpu0.layout.xaxis.range, [...new Set(gpu0.data.at(-1).y)].sort()]")
        assert drawn == [[144, 156], [0, 80]]


def test_now_refreshes_itself_keeps_the_focus_and_says_when_it_cannot(portal, browser):
    page = browser.new_page()
    page.clock.install()
    page.goto(portal.links[0])
    page.locator("#idle a").first.focus()
    page.evaluate("document.getElementById('live').dataset.old = 1")
    page.clock.run_for(10_000)
    page.wait_for_selector("#live:not([data-old])", timeout=120_000)
    assert page.evaluate("document.activeElement.closest('section').id") == "idle"
    page.route("**/*", lambda route: route.abort())
    page.clock.run_for(10_000)
    page.get_by_text("This is out of date: the portal cannot be reached").wait_for()
    page.close()


def test_a_what_if_can_be_mended_and_cancelled(portal, browser):
    page = browser.new_page()
    page.goto(portal.links[0])
    page.goto(f"{portal.address}whatif")
    page.get_by_label("Longest time limit").first.fill("soon")
    page.get_by_role("button", name="Run").click()
    assert "max_time" in page.get_by_role("alert").inner_text()
    assert page.get_by_label("Longest time limit").first.input_value() == "soon"
    page.get_by_label("Longest time limit").first.fill("30m")
    # A report before it keeps the run waiting, however fast this machine is.
    portal.owner().get("api/report")
    page.get_by_role("button", name="Run").click()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("link", name="Change it and run again").click()
    assert page.get_by_label("Longest time limit").first.input_value() == "30m"
    assert [task["state"] for task in portal.owner().get("api/whatif").json()] == ["cancelled"]
    page.goto(f"{portal.address}report")
    page.get_by_role("link", name="Save as one file").wait_for(timeout=240_000)
    check(page, LAPTOP)
    page.close()


def test_the_demo_shows_each_role_and_labels_its_data(browser, tmp_path):
    with serving(tmp_path, "--demo") as portal:
        ready(portal.owner())
        for link, role in zip(portal.links, ("operator", "coordinator", "user"), strict=True):
            assert portal.client().get(link.replace("?", "api/me?")).json()["role"] == role
        counts = portal.owner().get("api/now").json()["by_gpu_type"][0]
        assert all(counts[status] for status in ("working", "idle", "down", "silent"))
        job_id = portal.owner().get("api/jobs?state=RUNNING&finding=starved").json()[0]["job_id"]
        with signed_in(browser, portal.links[0]) as page:
            for path in ("", "jobs", "usage", "cluster", f"jobs/{job_id}"):
                page.goto(portal.address + path)
                assert "This data is generated" in page.inner_text("main")
            page.get_by_role("button", name="Close-up of the end").click()
            page.get_by_text("Each step is one sample of 100 ms").wait_for()
