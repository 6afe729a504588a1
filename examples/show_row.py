"""Load a built dataset with stock `datasets`, and show its first row: show_row.py DATASET"""

import sys
import textwrap

import datasets

dataset = datasets.load_dataset(sys.argv[1])
print(dataset.num_rows)
row = next(iter(dataset.values()))[0]
objects = {f"objects.{key}": values for key, values in row.pop("objects").items()}
for name, value in (row | objects).items():
    print(f"{name:22}", textwrap.shorten(repr(value), 76))
