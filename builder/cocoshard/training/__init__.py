"""From a dataset's rows to a trainer, and from a model's predictions back to COCO."""

from cocoshard.training.results import to_results
from cocoshard.training.targets import to_annotations, to_masks

__all__ = ["to_annotations", "to_masks", "to_results"]
