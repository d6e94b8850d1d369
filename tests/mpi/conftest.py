import sys

import pytest
from helpers.launches import MPIS, plain, prepare


@pytest.fixture(autouse=True)
def _both_mpis(tmp_path_factory, tmp_path, monkeypatch):
    prepare(tmp_path_factory.mktemp("mpi"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FALLOW_TEST_OF", str(tmp_path))


@pytest.fixture(params=MPIS)
def mpi(request):
    return request.param


@pytest.fixture
def python(mpi, monkeypatch, tmp_path):
    """Gives the words that launch Python on some ranks."""
    monkeypatch.setenv("MPI4PY_MPIABI", mpi)
    # Debian gives MPICH's library another name than the one that mpi4py's wheel asks for.
    (tmp_path / "libmpi.so.12").symlink_to(plain(["gcc", "-print-file-name=libmpich.so.12"]).strip())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    return lambda ranks, *words: ["timeout", "120", f"mpirun.{mpi}", "-n", str(ranks), sys.executable, *map(str, words)]
