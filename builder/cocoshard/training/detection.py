"""`DetectionDataset`: a split's rows for a `DataLoader`, with the targets that trainers take."""

import io
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any, SupportsIndex

import pyarrow.compute as pc
from PIL import ExifTags, Image, ImageOps

from cocoshard.base.errors import DatasetError, UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.text import counted, flag, shown
from cocoshard.base.values import Record
from cocoshard.dataset.features import (
    Feature,
    Leaf,
    ListOf,
    class_names_of,
    leaves,
    parse_features,
)
from cocoshard.drawing import in_colour
from cocoshard.training.reading import SplitRows
from cocoshard.training.targets import (
    FIRST_LABEL,
    TARGET_COLUMNS,
    PlainRow,
    Target,
    id_number,
    require_target,
    to_annotations,
    to_arrays,
)


class DetectionDataset:
    """One split of a built dataset, read an image at a time from where it lies, with no copy.

    It keeps to the version that it opened, and checks each picture against its hash.

    Args:
        path: A built dataset: a folder, an fsspec URL, or a name on the Hub.
        split: The split's name.
        target: With None, an item is the row as `datasets` gives it. With `detr` it is an RGB
            image and `to_annotations(row)`. With `torchvision` it is an RGB image and a dict of
            `boxes` (corners), `labels` (from 1), `image_id`, and `masks` and `keypoints` if the
            split has them.
        transform: Called with the row, or with the image and its target. Its result is the item.
        revision: A version's number or tag; on the Hub, also a branch or a commit.
        storage_options: Passed to fsspec.

    Attributes:
        class_names: The name of each class index.
        num_classes: How many labels a model needs. For `torchvision` it counts the background.
        version: The number of the version that is read.

    Example:
        >>> rows = cocoshard.DetectionDataset("out", "train", target="detr")
        >>> image, target = rows[0]
        >>> len(rows), image.size, [own["category_id"] for own in target["annotations"]]
        (24, (256, 256), [3, 1])
    """

    def __init__(
        self,
        path: PathLike,
        split: str,
        target: Target | None = None,
        transform: Callable[..., Any] | None = None,
        *,
        revision: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        require_target(target)
        if target == "torchvision" and not find_spec("torch"):
            raise UsageError('target="torchvision" gives tensors, and needs torch. Install it.')
        if not (transform is None or callable(transform)):
            raise UsageError(f"transform must be a function or None; got {shown(transform)}.")
        self.target, self.transform = target, transform
        columns = TARGET_COLUMNS if target else None
        self._rows = rows = SplitRows(path, str(split), revision, storage_options, columns)
        self.version, self.class_names = rows.version, class_names_of(rows.features)
        self.num_classes = len(self.class_names) + FIRST_LABEL[target]
        self._image_columns = {
            name: feature
            for name, feature in parse_features(rows.features).items()
            if any(leaf.name == "Image" for _, leaf in leaves(feature))
        }
        self._keypoints = _most_keypoints(rows) if target == "torchvision" else 0

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self._items([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Several items, whose pictures are fetched together. A `DataLoader` calls it."""
        if type(self).__getitem__ is not DetectionDataset.__getitem__:
            return [self[index] for index in indices]  # A subclass must not be passed over.
        return self._items(indices)

    def collate(self, items: Sequence[Any]) -> Any:
        """A batch, for a `DataLoader`'s `collate_fn`: a list of images and a list of targets.

        Rows, and whatever else is no tuple, stay one list. For `torchvision`, an image that is
        still Pillow's becomes a tensor of floats from 0 to 1, which is what its detectors take.
        """
        if not (items and isinstance(items[0], tuple)):
            return list(items)
        images, *others = map(list, zip(*items, strict=True))
        if self.target == "torchvision":
            from cocoshard.training.tensors import image_tensor

            images = [image_tensor(own) if isinstance(own, Image.Image) else own for own in images]
        return images, *others

    def _items(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        positions, count = list(map(operator.index, indices)), len(self)
        if wrong := [index for index in positions if not -count <= index < count]:
            raise IndexError(f"There is no row {wrong[0]}: the split has {counted(count, 'row')}.")
        items = []
        for row, picture in self._rows.take([index % count for index in positions]):
            row["image"] = {"bytes": picture, "path": row["file_name"]}
            if self.target:
                item = self._with_target(row)
                items.append(self.transform(*item) if self.transform else item)
            else:
                row = {name: row[name] for name in self._rows.features}
                row |= {n: self._decoded(row[n], f, row) for n, f in self._image_columns.items()}
                items.append(self.transform(row) if self.transform else row)
        return items

    def _with_target(self, row: Record) -> tuple[Image.Image, Record]:
        image = self._image(row["image"]["bytes"], row)
        if image.mode != "RGB":
            # Pillow would clip more than 8 bits to white.
            is_deep = image.mode == "F" or image.mode.startswith("I")
            image = in_colour(image) if is_deep else image.convert("RGB")
        row = PlainRow(row, width=image.width, height=image.height)
        if self.target == "detr":
            return image, to_annotations(row)
        from cocoshard.training.tensors import to_tensors

        tensors = to_tensors(to_arrays(row, self._keypoints), (image.height, image.width))
        return image, tensors | {"image_id": id_number(row["image_id"])}

    def _decoded(self, value: Any, feature: Feature, row: Record) -> Any:
        """Return a cell with each image in it opened, as its feature asks."""
        if value is None:
            return None
        if isinstance(feature, ListOf):
            return [self._decoded(item, feature.item, row) for item in value]
        if not isinstance(feature, Leaf):
            return {n: self._decoded(value[n], own, row) for n, own in feature.members.items()}
        settings = feature.spelling or {}
        if feature.name != "Image" or not settings.get("decode", True) or value["bytes"] is None:
            return value
        image = self._image(value["bytes"], row)
        return image.convert(settings["mode"]) if settings.get("mode") else image

    def _image(self, data: bytes, row: Record) -> Image.Image:
        """Return an image as `datasets` decodes it, which is turned as its EXIF says."""
        try:
            image = Image.open(io.BytesIO(data))
            image.load()
            is_turned = ExifTags.Base.Orientation in image.getexif()
            return ImageOps.exif_transpose(image) if is_turned else image
        except MemoryError:
            raise
        except Exception as error:  # Pillow's readers raise all sorts of errors on damaged files.
            name, remove = row["file_name"], flag("cocoshard remove", self._rows.url)
            raise DatasetError(
                f"An image of {shown(name)} is stored as its source had it, but does not decode "
                f"({error}). Mend it there, or take it out: {remove} {flag('--image', name)}"
            ) from error


def _most_keypoints(rows: SplitRows) -> int:
    """Return the most keypoints that any object has, since a batch needs as many on each."""
    if "keypoints" not in rows.features["objects"]["feature"]:
        return 0
    lists = (batch["objects"].field("keypoints").flatten() for batch in rows.batches)
    return math.ceil(max(pc.max(own.value_lengths()).as_py() or 0 for own in lists) / 3)
