"""Each file format, as a source of pieces."""
