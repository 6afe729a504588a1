"""The JSON files that `load_from_disk` and `load_dataset` read beside the data."""

import json
import posixpath
from collections.abc import Sequence

from cocoshard.base.values import Record, digest
from cocoshard.dataset import paths
from cocoshard.dataset.manifest import Manifest


def dataset_info(manifest: Manifest) -> Record:
    splits = {
        split: {
            "name": split,
            "num_bytes": sum(shard.arrow_bytes for shard in shards),
            "num_examples": sum(shard.rows for shard in shards),
        }
        for split, shards in manifest.splits().items()
    }
    files = (shard.files.get(manifest.main_format) for shard in manifest.shards)
    return {
        "features": manifest.features,
        "splits": splits,
        "download_size": sum(file.size for file in files if file),
        "dataset_size": sum(split["num_bytes"] for split in splits.values()),
    }


def infos_file(manifest: Manifest) -> bytes:
    return json_file({"default": {"config_name": "default", **dataset_info(manifest)}})


def split_state_files(
    split: str, info: Record, names: Sequence[str], content: object
) -> dict[str, bytes]:
    """`content` must differ when the rows do, or `Dataset.map` would return its cached result."""
    state: Record = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": digest([split, content])[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": split,
    }
    return {
        f"{split}/{paths.SPLIT_INFO}": json_file(info),
        f"{split}/{paths.STATE}": json_file(state),
    }


def state_files(manifest: Manifest) -> dict[str, bytes]:
    """In the order in which to write them: a file comes after all that it leads a reader to."""
    if "arrow" not in manifest.formats:
        return {}
    files: dict[str, bytes] = {}
    for split, shards in manifest.splits().items():
        names = [posixpath.basename(shard.files["arrow"].path) for shard in shards]
        info = {"features": manifest.features}
        files |= split_state_files(split, info, names, [shard.digest for shard in shards])
    return files | {paths.DATASET_DICT: json_file({"splits": list(manifest.splits())})}


def json_file(value: Record) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
