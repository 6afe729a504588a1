"""The one way from a source to rows, and from rows to a committed dataset."""
