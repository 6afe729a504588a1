"""Reading outputs as users do, and running the command."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq


def parquet_rows(folder, split="*"):
    """What a plain glob finds."""
    files = sorted(folder.glob(f"data/{split}-*.parquet"))
    return [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]


def rows_below(folder):
    """Of every Parquet file in and below a folder, whatever wrote it."""
    files = sorted(Path(folder).rglob("*.parquet"))
    return [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]


def raw_rows(dataset):
    """A `datasets.Dataset` as Python values, with the images left as bytes."""
    return dataset.data.to_pylist()


def command(*arguments):
    return [sys.executable, "-m", "cocoshard", *map(str, arguments)]


def run(*arguments, **options):
    """Run `cocoshard` in a process of its own. It must never print a traceback."""
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=300, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done
