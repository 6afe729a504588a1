"""From a dataset's rows to a trainer, and from a model's predictions back to COCO."""
