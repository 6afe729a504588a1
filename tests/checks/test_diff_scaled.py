"""`diff` knows objects again on a picture that was shrunk."""

import re

import pytest

import cocoshard
from support.sources import annotation, coco, image, write_source


@pytest.mark.parametrize("versions", [(1, 2), (2, 1)])
def test_the_samples_boxes_masks_and_keypoints_are_only_rescaled(shared_sample, out, versions):
    objects = cocoshard.build(shared_sample, out).objects
    cocoshard.curate(out, max_side=100)
    result = cocoshard.diff(*(f"{out}@{number}" for number in versions))
    details = [text for own in result.images for text in own["details"][1:]]
    assert sum(int(re.match(r"(\d+) objects? rescaled ", text)[1]) for text in details) == objects
    assert (len(result.images), result.objects_added, result.objects_removed) == (40, 0, 0)


def test_a_real_change_shows_through_two_shrinkings(tmp_path, out):
    def build(*boxes):
        polygon = [[1.01, 2.25, 11.11, 2.25, 5.5, 14.33]]
        objects = [annotation(n, 1, bbox=box, segmentation=polygon) for n, box in enumerate(boxes)]
        cocoshard.build(write_source(tmp_path / "s", coco([image(1)], objects)), out)

    build([1.25, 2.25, 10, 12.5], [20, 10, 10, 10])
    build([1.25, 2.25, 10, 12.5], [21, 10, 10, 10], [30, 0, 5, 5])
    cocoshard.curate(out, max_side=28)
    cocoshard.curate(out, max_side=20)
    assert cocoshard.diff(f"{out}@1", out).images[0]["details"] == [
        "40 x 30 became 20 x 15",
        "2 objects rescaled (cat x2)",
        "1 object added (cat)",
        "1 object with new box (cat)",
    ]
