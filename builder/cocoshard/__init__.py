"""COCO data into the Hugging Face ecosystem, and out again.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cocoshard.base.version import VERSION

if TYPE_CHECKING:
    from cocoshard.base.errors import CocoshardError
    from cocoshard.base.problems import Problem
    from cocoshard.builder import CocoBuilder
    from cocoshard.commands.build import BuildResult, build
    from cocoshard.commands.check import CheckResult, check
    from cocoshard.commands.export import ExportResult, export
    from cocoshard.commands.preview import PreviewResult, preview
    from cocoshard.commands.push import PushResult, push
    from cocoshard.commands.repair import RepairResult, repair
    from cocoshard.commands.schema import arrow_schema
    from cocoshard.commands.verify import VerifyResult, verify
    from cocoshard.commands.write_state import WriteStateResult, write_state
    from cocoshard.loading import load_dataset, load_dataset_builder
    from cocoshard.training import to_annotations, to_masks, to_results

__version__ = VERSION
__all__ = [
    "BuildResult",
    "CheckResult",
    "CocoBuilder",
    "CocoshardError",
    "ExportResult",
    "PreviewResult",
    "Problem",
    "PushResult",
    "RepairResult",
    "VerifyResult",
    "WriteStateResult",
    "arrow_schema",
    "build",
    "check",
    "export",
    "load_dataset",
    "load_dataset_builder",
    "preview",
    "push",
    "repair",
    "to_annotations",
    "to_masks",
    "to_results",
    "verify",
    "write_state",
]

# Imported on first use: `datasets` takes over a second, and most commands do not need it.
_MODULES = {
    "base.errors": ("CocoshardError",),
    "base.problems": ("Problem",),
    "builder": ("CocoBuilder",),
    "commands.build": ("BuildResult", "build"),
    "commands.check": ("CheckResult", "check"),
    "commands.export": ("ExportResult", "export"),
    "commands.preview": ("PreviewResult", "preview"),
    "commands.push": ("PushResult", "push"),
    "commands.repair": ("RepairResult", "repair"),
    "commands.schema": ("arrow_schema",),
    "commands.verify": ("VerifyResult", "verify"),
    "commands.write_state": ("WriteStateResult", "write_state"),
    "loading": ("load_dataset", "load_dataset_builder"),
    "training": ("to_annotations", "to_masks", "to_results"),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"cocoshard.{module}"), name)
        raise AttributeError(f"module 'cocoshard' has no attribute {name!r}")
