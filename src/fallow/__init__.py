"""Fallow finds the capacity that lies idle in a Slurm cluster and wins it back."""

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """The exports in __init__.pyi load on first use, so that `--help` and the monitor need no Polars or NumPy."""
    # Not at the top, because the MPI keeper runs without site-packages.
    import lazy_loader

    load, _, names = lazy_loader.attach_stub(__name__, __file__)
    return names if name == "__all__" else load(name)
