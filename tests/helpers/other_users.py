"""Being another user for a while, so that the kernel itself says who may read what."""

import os
import pwd
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

NOBODY, DAEMON = pwd.getpwnam("nobody"), pwd.getpwnam("daemon")
OPERATORS = 4242
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root: sudo make test")


@contextmanager
def shared_folder():
    """One that all users can enter, unlike pytest's own."""
    with tempfile.TemporaryDirectory(prefix="fallow-test-") as name, pytest.MonkeyPatch.context() as patch:
        Path(name).chmod(0o755)
        patch.setenv("FALLOW_CONFIG", os.devnull)
        patch.chdir(name)
        yield Path(name)


@contextmanager
def acting_as(user, *groups):
    """This Python may lie in root's home, so run the same code as root first, which imports it."""
    before = os.getgroups()
    os.setgroups(groups)
    os.setresgid(user.pw_gid, user.pw_gid, 0)
    os.setresuid(user.pw_uid, user.pw_uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups(before)


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable(paths, user, *groups):
    paths = list(paths)
    with acting_as(user, *groups):
        return {path for path in paths if os.access(path, os.R_OK)}
