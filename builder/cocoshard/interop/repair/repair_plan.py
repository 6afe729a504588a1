"""What each Parquet file should become, and what speaks against changing it."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from cocoshard.base.concurrency import map_ahead
from cocoshard.base.errors import DatasetError, StorageError
from cocoshard.base.options import StorageOptions
from cocoshard.base.progress import progress
from cocoshard.base.text import listed, shown
from cocoshard.dataset import paths
from cocoshard.dataset.commits import read_latest
from cocoshard.dataset.integrity import file_fault
from cocoshard.dataset.shard_reader import ShardReader
from cocoshard.interop.repair.descriptions import Description, Neighbours, choose
from cocoshard.interop.repair.diagnosis import Diagnosis, FeatureHints, RepairPlan
from cocoshard.interop.repair.parquet_files import ParquetFiles
from cocoshard.storage.locations import open_parent


def plan_repairs(
    files: ParquetFiles,
    like: Sequence[Description],
    image_columns: Sequence[str],
    storage_options: StorageOptions,
    warn: Callable[[str], None],
) -> list[RepairPlan]:
    store, schemas = files.store, _schemas(files, like, image_columns)
    neighbours = Neighbours(files, storage_options, warn)
    # A folder may hold several tables, such as the configurations of a dataset.
    tables: dict[object, dict[str, pa.Schema]] = defaultdict(dict)
    hints = {}
    for path, schema in schemas.items():
        given, nearby = choose(like, schema.names, path), neighbours.describing(path, schema.names)
        key = frozenset(schema.names), id(given), id(nearby)
        tables[key][path] = schema
        hints[key] = FeatureHints(given.features if given else {}, nearby, image_columns)
    with progress("Examining", len(schemas), "file") as advance:
        diagnoses = (Diagnosis(store, tables[key], known, warn) for key, known in hints.items())
        return [plan for diagnosis in diagnoses for plan in diagnosis.plans(advance)]


def _schemas(
    files: ParquetFiles, like: Sequence[Description], image_columns: Sequence[str]
) -> dict[str, pa.Schema]:
    store = files.store
    found = map_ahead(
        lambda path: ShardReader(store, path).schema(), files.data, min(8, store.threads)
    )
    schemas = dict(zip(files.data, found, strict=True))
    for path, schema in schemas.items():
        if len(set(schema.names)) < len(schema):
            raise DatasetError(f"{store.locate(path)} has two columns of one name. Rename one.")
    columns = dict.fromkeys(name for schema in schemas.values() for name in schema.names)
    has = f"Its columns are {listed(map(shown, columns), 20)}."
    for name in image_columns:
        if name not in columns:
            raise DatasetError(f"{files.location} has no column {shown(name)}. {has}")
    if like and not any(columns.keys() & description.features.keys() for description in like):
        raise DatasetError(
            f"{files.location} has none of the columns of {like[0].location}. {has} Check --like."
        )
    return schemas


def outdated_descriptions(plans: Sequence[RepairPlan]) -> Iterator[str]:
    """`load_dataset` believes a folder's card above its files, and the card is not ours to edit."""
    for plan in plans:
        if plan.nearby and not plan.nearby.location.endswith(paths.SPLIT_INFO):
            said, found = plan.nearby.features, plan.features
            if names := [name for name in found | said if said.get(name) != found.get(name)]:
                columns = listed(map(shown, names))
                yield (
                    f"{plan.nearby.location} differs from the files in {columns}. Update or "
                    "remove its features, which load_dataset(folder) follows."
                )


def require_unmanaged(
    files: ParquetFiles, plans: Sequence[RepairPlan], storage_options: StorageOptions
) -> None:
    """Refuse to change files in place whose sizes or checksums a table format has recorded."""
    changing = [plan.path for plan in plans if plan.damaged]
    store, remedy = files.store, "Write the repaired files elsewhere with --output."
    if changing and store.sizes("_delta_log"):
        raise DatasetError(f"{store.url} is a Delta table, whose log lists its files. {remedy}")
    for folder in {os.path.dirname(store.locate(path)) for path in changing}:
        if posixpath.basename(folder) != paths.DATA:
            continue
        root, _ = open_parent(folder, storage_options)
        try:
            manifest = None if root.url.endswith("://") else read_latest(root)
        except StorageError:  # The folder above need not be open to this user.
            continue
        built = {root.locate(file.path): file for file in manifest.files()} if manifest else {}
        for location in map(store.locate, changing):
            if location in built and not file_fault(root, built[location]):
                raise DatasetError(
                    f"{location} is an intact shard of a dataset that cocoshard built, and these "
                    f"options would change it. {remedy}"
                )
