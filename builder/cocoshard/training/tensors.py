"""The `torchvision` target as tensors. Only this module imports torch, which is no dependency."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

# For each key, what makes a tensor one that torchvision's v2 transforms move with the image.
_KINDS: dict[str, Any] = {}
_MOVES = (
    "affine center_crop crop elastic horizontal_flip pad perspective resize resized_crop rotate "
    "vertical_flip"
).split()


def to_tensors(arrays: Mapping[str, Any], canvas_size: tuple[int, int]) -> dict[str, Any]:
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return {
        k: _KINDS[k](t, canvas_size=canvas_size) if k in _KINDS else t for k, t in tensors.items()
    }


def image_tensor(image: Image.Image) -> Any:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255


# A torchvision that was built for another torch raises a RuntimeError, and one before 0.23 has no
# `KeyPoints`.
with suppress(ImportError, RuntimeError):
    from torchvision.tv_tensors import BoundingBoxes, Mask

    _KINDS["boxes"] = partial(BoundingBoxes, format="XYXY")
    _KINDS["masks"] = lambda masks, canvas_size: Mask(masks)

    from torchvision.transforms.v2 import functional
    from torchvision.tv_tensors import KeyPoints

    class VisibleKeyPoints(KeyPoints, Mask):  # type: ignore[misc]
        """x, y and visibility, which Keypoint R-CNN needs and `KeyPoints` has no room for.

        It is a `Mask` too, since `SanitizeBoundingBoxes` drops only those along with their boxes.
        """

        @classmethod
        def _wrap(cls, tensor: Any, *, canvas_size: tuple[int, int], **_: Any) -> Any:
            return super()._wrap(tensor, canvas_size=canvas_size, check_dims=False)

        @classmethod
        def _wrap_output(cls, output: Any, *arguments: Any) -> Any:
            """Keep the type through `clone` and `to`."""
            output = super()._wrap_output(output, *arguments)
            return cls.wrap(output, output) if isinstance(output, KeyPoints) else output

    def _moved(move: Any, points: VisibleKeyPoints, *arguments: Any, **keywords: Any) -> Any:
        """Move the points as `KeyPoints`. One that leaves the image is no longer labelled."""
        places, visibility = points.as_subclass(torch.Tensor).split([2, 1], -1)
        moved = KeyPoints(places.contiguous(), canvas_size=points.canvas_size)
        moved = move(moved, *arguments, **keywords)
        size, places = moved.canvas_size, moved.as_subclass(torch.Tensor)
        # A flip takes a point on the far edge to -1.
        is_inside = ((places >= -1) & (places <= places.new_tensor(size[::-1]))).all(-1, True)
        kept = torch.cat([places, visibility], -1).where(is_inside & (visibility > 0), 0)
        return VisibleKeyPoints(kept, canvas_size=size)

    for _move in (getattr(functional, name) for name in _MOVES):
        functional.register_kernel(_move, VisibleKeyPoints)(partial(_moved, _move))
    _KINDS["keypoints"] = VisibleKeyPoints
