"""Locks exclude every release of Fallow, and leave their files alone."""

import errno
import os
import subprocess
import sys
from contextlib import closing

import pytest
from portalocker.portalocker import PosixLocker

from fallow import FallowError
from fallow.pack.roster import Roster
from fallow.store.folder import locked_store
from fallow.store.measurements import locked_node


def is_free(path, call):
    code = f"import fcntl, sys; fcntl.{call}(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return not subprocess.run([sys.executable, "-c", code, path], capture_output=True).returncode


@pytest.mark.parametrize(
    ("hold", "name", "call"),
    [(locked_store, ".lock", "lockf"), (lambda store: locked_node(store, "g1"), "nodes/g1/.lock", "flock")],
)
def test_a_lock_excludes_the_call_that_releases_make(hold, name, call, tmp_path):
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("kept")
    with hold(tmp_path):
        assert not is_free(path, call)
    assert is_free(path, call) and path.read_text() == "kept"


def test_without_locks_a_store_is_refused_but_a_sweep_runs(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(PosixLocker, "locker", refuse)
    with pytest.raises(FallowError, match=r"cannot lock .*No locks available\. Use a file system with locks"):
        locked_store(tmp_path).__enter__()
    with closing(Roster(tmp_path, "7")) as roster:
        assert roster.sign_of(roster.name).job == "7"
