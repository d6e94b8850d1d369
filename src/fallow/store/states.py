"""Each node's current state in a store. Nothing here may load Polars."""

import os
from pathlib import Path
from urllib.parse import quote

import msgspec

from fallow.model.errors import InputError
from fallow.model.input_guards import Versioned, decode_json
from fallow.model.samples.node_state import FORMAT_VERSION, NodeState
from fallow.model.samples.retention import FILE_MODES, Readers
from fallow.store.access import MARKER
from fallow.system.access import enterable

_MOST_BYTES = 1 << 20


def folder_name(node: str) -> str:
    """A folder name for the node that is never hidden and never a path, whatever the node is called."""
    return quote(node, safe="").replace(".", "%2E", int(node.startswith(".")))


def state_path(store: Path, node: str) -> Path:
    return store / "nodes" / folder_name(node) / "state.json"


def write_state(store: Path, node: str, content: bytes, readers: Readers) -> None:
    """Replaces the node's state file. Nothing is written if the store is missing, as under an empty mount point.

    The file is not flushed to disk: another follows within seconds, and readers never act on a damaged one.
    """
    if not (store / MARKER).exists():
        return
    path, mode = state_path(store, node), FILE_MODES[readers]
    if not path.parent.is_dir():
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(enterable(mode), exist_ok=True)
    new = path.with_name(".state.new")
    new.unlink(missing_ok=True)
    with open(new, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
    new.replace(path)


def read_state(store: Path, node: str) -> NodeState | None:
    """The node's last published state, or None. Check its `time`: a node that went silent leaves its last state."""
    path = state_path(store, node)
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES)
        if (version := decode_json(content, Versioned).format_version) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; this Fallow reads {FORMAT_VERSION}.")
        state = decode_json(content, NodeState)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if state.node != node:
        raise InputError(f"{path} is the state of another node.")
    return state
