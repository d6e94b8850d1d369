"""The names of nodes' folders. Nothing here may load Polars."""

from urllib.parse import quote


def folder_name(node: str) -> str:
    """A folder name for the node that is never hidden and never a path, whatever the node is called."""
    return quote(node, safe="").replace(".", "%2E", int(node.startswith(".")))
