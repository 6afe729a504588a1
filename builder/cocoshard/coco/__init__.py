"""COCO records to typed columns and back. Knows nothing of storage or `datasets`."""
