"""The monitor's spool files and `watch`'s recordings."""

from fallow.formats.base import File, Format
from fallow.formats.samples.takes import read_takes
from fallow.formats.text.files import OnDisk
from fallow.model.jobs.history import History
from fallow.system.checksummed_records import is_recording


def _read_recording(file: File) -> History:
    takes = read_takes(OnDisk(file.path, len(file.raw)) if file.path else file.raw, file.name)
    return History(recordings=tuple(takes), sources=(file.name,), notices=tuple(n for t in takes for n in t.notices))


FORMAT = Format(10, lambda file: is_recording(file.raw), _read_recording)
