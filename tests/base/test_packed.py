"""Large arrays take memory only while they are used."""

import sys

import numpy as np
import psutil
import pytest

from cocoshard.base.packed import TextSet, gathered, spilled


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a file's pages apart")
def test_making_or_taking_from_a_large_array_gives_back_the_pages_of_all():
    def mapped():
        return psutil.Process().memory_info().shared

    values = spilled(np.arange(5_000_000))
    for step in (lambda: spilled(np.ones(1_000_000)), lambda: gathered(values, np.array([7]))):
        assert values.sum() == 12_499_997_500_000
        before = mapped()
        step()
        assert before - mapped() > 0.8 * values.nbytes


def test_a_text_set_agrees_with_a_set():
    texts, seen = [f"{n * n % 150_001}\udce9" for n in range(80_000)], set()
    packed = TextSet()
    for text in texts + texts[:500]:
        assert packed.add(text) == (text not in seen)
        seen.add(text)
    assert len(packed) == len(seen) > 70_000
    assert all((text in packed) == (text in seen) for text in map("{}\udce9".format, range(999)))
