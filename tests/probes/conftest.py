from pathlib import Path

import pytest
from helpers.standin import gpus as standin


@pytest.fixture
def node(request, tmp_path, monkeypatch):
    """Its driver's version can be given as an indirect parameter."""
    gpus = standin.Gpus(tmp_path / "n", driver=getattr(request, "param", 580))
    for name, value in gpus.variables.items():
        monkeypatch.setenv(name, value)
    return gpus


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """The folder that is the stand-in DCGM host engine's address."""
    monkeypatch.setenv("PYTHONPATH", str(Path(standin.__file__).parent / "libraries"))
    (tmp_path / "uuids").write_text("GPU-n-0 GPU-n-1")
    return tmp_path
