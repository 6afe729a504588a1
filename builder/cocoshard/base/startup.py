"""Settings for processes that are cocoshard's own. The library never applies them to a user's."""

import logging
import os
import sys
import warnings


def prepare_process() -> None:
    # Damaged and huge images are reported as problems, with their names.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    # Nothing here multiplies matrices, and each of these threads reserves memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def hide_pandas() -> None:
    """pyarrow would spend a third of a second importing it, only to look for its types."""
    sys.meta_path.insert(0, _NoPandas())


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this cocoshard process does not use pandas", name=name)
