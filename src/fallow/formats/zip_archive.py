"""A zip archive: a collection from `fallow collect`, or one file in any other format."""

import io
import zipfile

from fallow.formats.base import File, Format
from fallow.formats.collection import MANIFEST, read_collection
from fallow.formats.detect import format_of
from fallow.formats.text.files import DAMAGE
from fallow.model.errors import InputError
from fallow.model.input_guards import check_unpacked
from fallow.model.jobs.history import History

_MAGIC = b"PK\x03\x04"


def _read_zip(file: File) -> History:
    data, source = file.data[:], file.name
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
    if content.startswith(_MAGIC):
        raise InputError(f"{source} holds another archive. Unpack it first.")
    member = File(source, content, file.options)
    return format_of(member).read(member)


FORMAT = Format(20, lambda file: file.data[:4] == _MAGIC, _read_zip)
