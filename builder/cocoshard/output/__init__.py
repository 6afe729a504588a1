"""A built dataset: its manifest, shards, card and state files, and publishing them."""
