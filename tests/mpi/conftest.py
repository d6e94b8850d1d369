import pytest
from helpers.launches import MPIS, prepare


@pytest.fixture(autouse=True)
def _both_mpis(tmp_path_factory, tmp_path, monkeypatch):
    prepare(tmp_path_factory.mktemp("mpi"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FALLOW_TEST_OF", str(tmp_path))


@pytest.fixture(params=MPIS)
def mpi(request):
    return request.param
