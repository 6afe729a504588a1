"""The seeds of generated cases. COCOSHARD_TEST_SEEDS says how many, in place of the usual."""

import os

import pytest


def seeds(usual, quick):
    """Those after the first `quick` are slow, unless they were asked for."""
    if asked := os.environ.get("COCOSHARD_TEST_SEEDS"):
        return range(int(asked))
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, usual))]
