"""Other programs' files: repairing Parquet, adding state files, and the master format."""
