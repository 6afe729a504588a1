"""`make compare` compares nothing after a build that stops, so its COCO sources must be read."""

import pytest

import cocoshard
from release import inputs
from support.sources import write_files


@pytest.mark.parametrize("seed", range(8))
def test_a_generated_source_asks_for_no_option(tmp_path, seed):
    assert cocoshard.check(write_files(tmp_path, inputs.coco_files(seed))).rows
