"""One reader for each format. `fallow.formats.detect` finds them, and picks one from a file's content."""
