"""Conditions, classes, and the edits and shrinking of a batch."""
