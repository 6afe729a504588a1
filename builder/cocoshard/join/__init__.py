"""Pairs the files of a source with their COCO records, and turns the rows into Arrow."""
