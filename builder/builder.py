"""The loading script for `datasets` 3.6. Later versions use `cocoshard.load_dataset_builder`."""

from cocoshard import CocoBuilder

__all__ = ["CocoBuilder"]
