"""What holds for every registered format."""

import gzip
import io
import zipfile

import polars as pl
import pytest
from helpers.support import CAPTURES, T0

from fallow.formats.base import File
from fallow.formats.detect import format_of, read_file, registered_formats
from fallow.model.errors import InputError
from fallow.model.jobs.table import SCHEMA
from fallow.model.options import ReadOptions

OPTIONS = ReadOptions(timezone="UTC")


def parquet_log():
    stream = io.BytesIO()
    pl.DataFrame({"job_id": [1], "submit": [T0], "start": [T0], "end": [T0 + 60]}).write_parquet(stream)
    return stream.getvalue()


SAMPLES = {
    "recordings": (CAPTURES / "format-1/watch.fallow").read_bytes(),
    "zip_archive": (CAPTURES / "format-1/collection.zip").read_bytes(),
    "parquet": parquet_log(),
    "sacct_json": (CAPTURES / "slurm-24.11/sacct.json").read_bytes(),
    "nvidia_smi": gzip.decompress((CAPTURES / "gpu/nvidia-smi_100ms.csv.gz").read_bytes()),
    "dmon": (CAPTURES / "gpu/dmon-dt.txt").read_bytes(),
    "unreadable_gpu_log": (CAPTURES / "files/smi-no-header.csv").read_bytes(),
    "swf": b"; Version: 2.2\n1 0 5 60 4 -1 -1 4 600 -1 1 1 1 1 1 1 -1 -1\n",
    "not_jobs": (CAPTURES / "slurm-24.11/scontrol-nodes.txt").read_bytes(),
    "sacct": (CAPTURES / "slurm-24.11/sacct-P.txt").read_bytes(),
}
REFUSALS = {"not_jobs": "--cluster", "unreadable_gpu_log": "--columns"}


def outcome(path, content):
    """The jobs and the number of sources of samples, or the message with which the file is refused."""
    path.write_bytes(content)
    try:
        history = read_file(path, OPTIONS)
    except InputError as error:
        assert str(path) in str(error)
        return str(error)
    assert history.jobs.schema == SCHEMA and history.sources == (str(path),)
    return history.jobs.rows(), len(history.recordings)


def test_each_format_has_a_sample_and_a_place_of_its_own_in_the_order():
    assert registered_formats().keys() == SAMPLES.keys()
    assert len({found.order for found in registered_formats().values()}) == len(SAMPLES)


@pytest.mark.parametrize("name", registered_formats())
def test_a_format_reads_its_sample_and_survives_half_of_it(name, tmp_path):
    content, path = SAMPLES[name], tmp_path / "no-suffix"
    plain = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    assert format_of(File(name, plain, OPTIONS, content)) is registered_formats()[name]
    found = outcome(path, content)
    assert REFUSALS[name] in found if name in REFUSALS else not isinstance(found, str) and any(found)
    outcome(path, content[: len(content) // 2])


@pytest.mark.parametrize("name", [name for name in registered_formats() if name not in ("recordings", "zip_archive")])
def test_a_format_reads_the_same_when_compressed_or_zipped(name, tmp_path):
    zipped, path = io.BytesIO(), tmp_path / "log"
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("log", SAMPLES[name])
    plain = outcome(path, SAMPLES[name])
    assert outcome(path, gzip.compress(SAMPLES[name])) == plain == outcome(path, zipped.getvalue())
