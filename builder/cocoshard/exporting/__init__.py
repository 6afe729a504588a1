"""From a dataset back to COCO files, and comparing a dataset with its source."""
