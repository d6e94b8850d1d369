"""Writing a `watch` recording: the spool's frames as one gzip stream that can be read up to wherever it was cut."""

import zlib
from collections.abc import Sequence
from typing import IO

from fallow.model.samples.records import Record
from fallow.system.checksummed_records import framed


class RecordingFile:
    """`file` must be unbuffered. After a failed write, `error` says why and the rest is left out."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._compressor = zlib.compressobj(wbits=31)
        self.error: str | None = None

    def write(self, records: Sequence[Record]) -> None:
        if records:
            compressed = self._compressor.compress(b"".join(map(framed, records)))
            self._put(compressed + self._compressor.flush(zlib.Z_SYNC_FLUSH))

    def finish(self) -> None:
        self._put(self._compressor.flush())

    def _put(self, data: bytes) -> None:
        try:
            while data and not self.error:
                data = data[self._file.write(data) :]
        except OSError as error:
            self.error = error.strerror
