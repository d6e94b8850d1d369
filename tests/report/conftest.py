import pytest
from helpers.support import run_json


@pytest.fixture(scope="session")
def demo_study(tmp_path_factory):
    """The demo's JSON, and its page."""
    page = tmp_path_factory.mktemp("demo") / "demo.html"
    return run_json("demo", "--out", page), page
