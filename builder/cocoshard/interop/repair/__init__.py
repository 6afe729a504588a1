"""Giving Parquet files back the features that another writer dropped."""
