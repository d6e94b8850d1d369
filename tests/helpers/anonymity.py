"""Searching outputs for a marker that stands in every name, and comparing them apart from their names."""

import zipfile

from plotly.offline import get_plotlyjs

MARKER = "zqx"


def page_text(path):
    """With the charts' data, but without the library that draws them."""
    return path.read_text().replace(get_plotlyjs(), "")


def contents(collection):
    with zipfile.ZipFile(collection) as archive:
        return "".join(archive.read(name).decode(errors="replace") for name in archive.namelist())


def figures(result, path=""):
    """Every number of some JSON with its place. Rows may be sorted by name, so their order does not count."""
    if isinstance(result, dict):
        return sorted(
            found for key, item in result.items() if key != "engine_s" for found in figures(item, f"{path}.{key}")
        )
    if isinstance(result, list):
        return sorted(found for item in result for found in figures(item, path))
    return [(path, f"{result:.9g}")] if isinstance(result, int | float) else []
