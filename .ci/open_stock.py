"""Open builds of the sample in every stock way, in an environment that has no cocoshard."""

import importlib.util
import sys

import datasets
from PIL import Image

assert importlib.util.find_spec("cocoshard") is None
datasets.disable_progress_bars()
for folder in sys.argv[1:]:
    for dataset in (
        datasets.load_dataset(folder, split="train"),
        datasets.load_dataset(folder, split="train", streaming=True),
        datasets.load_dataset("parquet", data_files=f"{folder}/data/train-*", split="train"),
        datasets.load_from_disk(folder)["train"],
    ):
        assert [isinstance(row["image"], Image.Image) for row in dataset] == [True] * 24
        objects = dataset.features["objects"]
        is_old = datasets.__version__.startswith("3.")
        label = objects.feature["category"] if is_old else objects["category"].feature
        assert label.names == ["circle", "square", "triangle", "star"]
print(f"datasets {datasets.__version__} opened {len(sys.argv) - 1} builds in 4 ways")
