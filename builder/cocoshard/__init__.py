"""COCO data into the Hugging Face ecosystem, and out again.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cocoshard.base import VERSION

if TYPE_CHECKING:
    from cocoshard.base.errors import CocoshardError as CocoshardError
    from cocoshard.base.problems import Problem as Problem
    from cocoshard.builder import CocoBuilder as CocoBuilder, CocoConfig as CocoConfig
    from cocoshard.commands.add import add as add
    from cocoshard.commands.build import BuildResult as BuildResult, build as build
    from cocoshard.commands.check import CheckResult as CheckResult, check as check
    from cocoshard.commands.curate import curate as curate, move as move, remove as remove
    from cocoshard.commands.diff import DiffResult as DiffResult, diff as diff
    from cocoshard.commands.export import ExportResult as ExportResult, export as export
    from cocoshard.commands.info import InfoResult as InfoResult, info as info
    from cocoshard.commands.preview import PreviewResult as PreviewResult, preview as preview
    from cocoshard.commands.push import PushResult as PushResult, push as push
    from cocoshard.commands.repair import (
        RepairResult as RepairResult,
        arrow_schema as arrow_schema,
        repair as repair,
    )
    from cocoshard.commands.restore import RestoreResult as RestoreResult, restore as restore
    from cocoshard.commands.tag import TagResult as TagResult, tag as tag
    from cocoshard.commands.verify import VerifyResult as VerifyResult, verify as verify
    from cocoshard.commands.write_state import (
        WriteStateResult as WriteStateResult,
        write_state as write_state,
    )
    from cocoshard.loading import (
        load_dataset as load_dataset,
        load_dataset_builder as load_dataset_builder,
    )
    from cocoshard.training.detection import DetectionDataset as DetectionDataset
    from cocoshard.training.results import to_results as to_results
    from cocoshard.training.targets import to_annotations as to_annotations, to_masks as to_masks

__version__ = VERSION

# Imported on first use: `datasets` takes over a second, and most commands do not need it.
_MODULES = {
    "base.errors": ("CocoshardError",),
    "base.problems": ("Problem",),
    "builder": ("CocoBuilder", "CocoConfig"),
    "commands.add": ("add",),
    "commands.curate": ("curate", "move", "remove"),
    "commands.diff": ("DiffResult", "diff"),
    "commands.info": ("InfoResult", "info"),
    "commands.restore": ("RestoreResult", "restore"),
    "commands.tag": ("TagResult", "tag"),
    "commands.build": ("BuildResult", "build"),
    "commands.check": ("CheckResult", "check"),
    "commands.export": ("ExportResult", "export"),
    "commands.preview": ("PreviewResult", "preview"),
    "commands.push": ("PushResult", "push"),
    "commands.repair": ("RepairResult", "arrow_schema", "repair"),
    "commands.verify": ("VerifyResult", "verify"),
    "commands.write_state": ("WriteStateResult", "write_state"),
    "loading": ("load_dataset", "load_dataset_builder"),
    "training.detection": ("DetectionDataset",),
    "training.results": ("to_results",),
    "training.targets": ("to_annotations", "to_masks"),
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"cocoshard.{module}"), name)
        raise AttributeError(f"module 'cocoshard' has no attribute {name!r}")
