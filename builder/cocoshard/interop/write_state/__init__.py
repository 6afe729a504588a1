"""Making another builder's output open with `load_from_disk`."""
