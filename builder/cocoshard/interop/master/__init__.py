"""The master format: a Parquet row for each row of the metadata table, with COCO as JSON text."""
