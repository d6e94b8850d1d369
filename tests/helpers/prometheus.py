"""A real Prometheus server."""

import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from helpers.monitors import until


@contextmanager
def prometheus(folder, configuration="", web=""):
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("needs Prometheus: apt-get install prometheus")
    (folder / "prometheus.yml").write_text(configuration)
    (folder / "web.yml").write_text(web)
    if (folder / "series.txt").exists():
        subprocess.run(
            ["promtool", "tsdb", "create-blocks-from", "openmetrics", "series.txt", "data"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
    options = [
        "--config.file=prometheus.yml",
        "--web.config.file=web.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["prometheus", *options], cwd=folder, stderr=log) as server,
    ):
        try:
            until(lambda: "ready to receive" in (folder / "log").read_text())
            yield (
                "http://"
                + until(lambda: re.search(r"Listening on.*(127\.0\.0\.1:\d+)", (folder / "log").read_text()))[1]
            )
        finally:
            server.terminate()
