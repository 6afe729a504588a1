"""What a kill would leave of a folder, at each point where it could strike."""

import os
import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def stopping_points(folder):
    """Yield a list that gets a copy of the folder from before each rename and each deletion."""
    copies = []

    def watched(operation):
        def run(*paths, **options):
            if str(paths[-1]).startswith(f"{folder}/") and os.path.exists(paths[0]):
                copies.append(shutil.copytree(folder, f"{folder}-stopped-{len(copies)}"))
            return operation(*paths, **options)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(os, "remove", watched(os.remove))
        yield copies
