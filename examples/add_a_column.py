"""A `CocoBuilder` that adds a column: python examples/add_a_column.py SOURCE OUTPUT"""

import io
import sys

import datasets
from PIL import Image, ImageStat

import cocoshard


class WithBrightness(cocoshard.CocoBuilder):
    def _info(self):
        info = super()._info()
        info.features["brightness"] = datasets.Value("float64")
        return info

    def _generate_examples(self, pieces):
        for key, row in super()._generate_examples(pieces):
            grey = Image.open(io.BytesIO(row["image"]["bytes"])).convert("L")
            yield key, {**row, "brightness": ImageStat.Stat(grey).mean[0] / 255}


if __name__ == "__main__":
    source, output = sys.argv[1:]
    builder = WithBrightness(data_dir=source)
    builder.download_and_prepare(output, file_format="parquet")
    print(builder.as_dataset())
