"""A built dataset: opening it, its manifest, shards, card and state files, and committing."""
