"""Annotation formats: a reader that gives COCO documents, beside the format's writers."""
