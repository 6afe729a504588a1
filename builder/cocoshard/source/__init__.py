"""The files of a source: listing, reading, finding pictures and the metadata table."""
