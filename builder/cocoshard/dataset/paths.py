"""The names of a dataset's files."""

import re

from cocoshard.dataset.manifest import File, Format

CARD = "README.md"
INFOS = "dataset_infos.json"
DATASET_DICT = "dataset_dict.json"
STATE = "state.json"
SPLIT_INFO = "dataset_info.json"
DATA = "data"
PRIVATE = ".cocoshard"
COMMITS = f"{PRIVATE}/manifests"
STAGING = f"{PRIVATE}/staging"
KEPT = f"{PRIVATE}/kept-"

_MARKER = re.compile(r"[^/]+/[^/]+-0-unfinished-(\d+)\.(parquet|arrow)")


def commit_path(generation: int) -> str:
    return f"{COMMITS}/{generation:08d}.json"


def shard_path(form: Format, split: str, label: str, generation: int, digest: str) -> str:
    """Never reused, so that no cache can be stale and no slow writer can delete a newer file."""
    return f"{_start(form, split)}-{label}-{generation}-{digest[:12]}.{form}"


def attachment_path(kind: str, ending: str, generation: int, checksum: str) -> str:
    return f"{PRIVATE}/{kind}-{generation}-{checksum[:12]}.{ending}"


def marker_path(form: Format, split: str, generation: int) -> str:
    """Sorts before the split's shards, so that a glob meets it first."""
    return f"{_start(form, split)}-0-unfinished-{generation}.{form}"


def marker_generation(path: str) -> int | None:
    match = _MARKER.fullmatch(path)
    return int(match[1]) if match else None


def is_parquet_data(path: str) -> bool:
    """Whether a glob of `data/*.parquet` finds it."""
    return path.rpartition("/")[0] == DATA and path.endswith(".parquet")


def shard_kind(path: str) -> tuple[Format, str] | None:
    """The format and split of a shard's path."""
    folder, _, name = path.partition("/")
    if folder == PRIVATE:
        return None
    return ("parquet", name.partition("-")[0]) if folder == DATA else ("arrow", folder)


def staging_folder(generation: int) -> str:
    """One for each commit, so that publishing one never clears the next one's work."""
    return f"{STAGING}/{generation}"


def staged_path(generation: int, file: File) -> str:
    """Without the file's ending, so that no glob finds it."""
    return f"{staging_folder(generation)}/{re.sub(r'[./]', '_', file.path)}-{file.checksum[:12]}"


def kept_path(path: str) -> str:
    """Where an earlier version's file lies. No glob finds it there."""
    return KEPT + re.sub(r"[./]", "_", path.removeprefix(f"{PRIVATE}/"))


def _start(form: Format, split: str) -> str:
    return f"{DATA}/{split}" if form == "parquet" else f"{split}/data"
