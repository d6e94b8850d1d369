"""Reading a file of any supported format, which is told from its content."""

import io
import re
import zipfile
from pathlib import Path

from fallow.formats.clusters import describes_nodes
from fallow.formats.collection import MANIFEST, read_collection
from fallow.formats.files import (
    DAMAGE,
    STANDARD_INPUT,
    Content,
    OnDisk,
    as_utf8,
    can_reread,
    check_lines,
    decode,
    decompressed,
    read_raw,
)
from fallow.formats.header import HEAD_BYTES, SURROUNDINGS
from fallow.formats.nvidia_smi import is_gpu_log, read_gpu_log
from fallow.formats.recordings import read_takes
from fallow.formats.slurm_json import read_json
from fallow.formats.slurm_limits import is_listing
from fallow.formats.slurm_settings import is_settings
from fallow.formats.swf import is_swf, read_swf
from fallow.formats.tables import read_parquet, read_text_table
from fallow.model.errors import InputError
from fallow.model.frames import is_recording
from fallow.model.history import History
from fallow.model.limits import check_unpacked
from fallow.model.options import ReadOptions
from fallow.model.progress import report_progress
from fallow.slurm.sacct import SAVE_COMMAND

_SNIFFED_BYTES = 8192
# JSON may follow a few lines such as a prompt, but a prompt too can start with a bracket.
_JSON_START = re.compile(rb'(?:[^\n"]*\n){0,20}?\s*(?=\{\s*["}]|\[\s*[{\]])')


def read_file(path: Path | str, options: ReadOptions, name: str | None = None) -> History:
    """`name` is what messages call it."""
    source = name or ("standard input" if str(path) == STANDARD_INPUT else str(path))
    report_progress(f"Reading {source}")
    data = read_raw(path)
    if is_recording(data):
        takes = read_takes(OnDisk(Path(path).absolute(), len(data)) if can_reread(path) else data, source)
        return History(recordings=tuple(takes), sources=(source,), notices=tuple(n for t in takes for n in t.notices))
    return _read_data(decompressed(data, source), source, options)


def _read_data(data: Content, source: str, options: ReadOptions) -> History:
    if data[:4] == b"PK\x03\x04":
        return _read_zip(data[:], source, options)
    if data[:4] == b"PAR1":
        return read_parquet(data[:], source, options)
    data = as_utf8(data)
    head = data[:_SNIFFED_BYTES]
    if not head.strip() and not data[:].strip():
        raise InputError(f"{source} is empty. Save a job log with: {SAVE_COMMAND}")
    if head.count(b"\0") * 10 > len(head):
        raise InputError(f"{source} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text or CSV.")
    if (start := _JSON_START.match(head)) and head.count(b"|", 0, start.end()) < 3:
        return read_json(_without_last_prompt(data[start.end() :]), source, options)
    check_lines(data, source)
    if is_gpu_log(head, options):
        return read_gpu_log(data, source, options)
    if is_swf(data[:HEAD_BYTES]) and not options.columns:
        return read_swf(data[:], source)
    if describes_nodes(decode(head)):
        raise InputError(f"{source} describes nodes, not jobs. Give it as --cluster {source}.")
    if is_listing(decode(head)) or (is_settings(decode(head)) and b"|" not in head):
        raise InputError(f"{source} holds Slurm's configuration, not jobs. Give it as --slurm-config {source}.")
    return read_text_table(data, source, options)


def _without_last_prompt(data: bytes) -> bytes:
    rest, _, last = data.rstrip().rpartition(b"\n")
    return rest if SURROUNDINGS.match(decode(last[:200])) else data


def _read_zip(data: bytes, source: str, options: ReadOptions) -> History:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
            check_unpacked(sum(entry.file_size for entry in archive.infolist()), len(data))
            if MANIFEST in names:
                return read_collection(archive, source)
            if "[Content_Types].xml" in names or "mimetype" in names:
                raise InputError(f"{source} is a spreadsheet or document. Save it as CSV.")
            if len(names) != 1:
                raise InputError(f"{source} is an archive of {len(names)} files. Unpack it and name the job logs.")
            content = archive.read(names[0])
    except OverflowError as error:
        raise InputError(f"{source}: {error}.") from error
    except (*DAMAGE, RuntimeError) as error:
        raise InputError(f"{source}: the archive is damaged or cut short ({error}).") from error
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{source} holds another archive. Unpack it first.")
    return _read_data(content, source, options)
