"""One reader for each format. `fallow.formats.detect` picks the reader from a file's content."""
