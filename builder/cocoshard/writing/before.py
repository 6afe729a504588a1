"""What a dataset holds before an `add`, as if each of its sources had been added."""

from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa

from cocoshard.base.errors import DatasetError, MissingFileError
from cocoshard.base.packed import spilled_column
from cocoshard.base.problems import Problems, StoredProblem
from cocoshard.base.values import Record
from cocoshard.dataset.features import features_of
from cocoshard.dataset.integrity import require_all_rows
from cocoshard.dataset.manifest import AddedSource, Shard
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.row_index import SCHEMA
from cocoshard.dataset.sources import in_folder
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.sources.origin import UNNAMED, is_usable_name


@dataclass(frozen=True)
class Before:
    sources: dict[str, AddedSource]
    shards: tuple[Shard, ...]
    index: pa.Table
    tables: dict[str, Record]
    problems: list[StoredProblem]
    # The name that its source is given, if `build` made it.
    built_source: str | None = None

    @property
    def lone_tables(self) -> set[str]:
        """The sources that are a table by itself."""
        return {name for name, source in self.sources.items() if source.is_table}

    @classmethod
    def of(cls, dataset: Dataset | None) -> "Before":
        if dataset is None:
            return cls({}, (), SCHEMA.empty_table(), {}, [])
        manifest, index = dataset.manifest, dataset.row_index
        if subclass := manifest.origin.subclass:
            raise subclass.refusal(
                dataset.store.url, "which new rows would not go through. Add to another dataset."
            )
        require_all_rows(dataset)
        problems = []
        with suppress(DatasetError, MissingFileError):  # No row depends on them.
            problems = dataset.problems()
        if manifest.sources:
            sources = {source.name: source for source in manifest.sources}
            # A curation in place gives the shards other keys than these have.
            keys = {key for shard in manifest.shards for key in shard.source_keys.values()}
            covered = Problems.parse(dataset.covered_problems().splitlines()).stored()
            problems += ((problem, key if key in keys else None) for problem, key in covered)
            return cls(sources, manifest.shards, index, dataset.tables(), problems)
        name = manifest.origin.name if is_usable_name(manifest.origin.name) else UNNAMED
        source = AddedSource(name, "", features_of(dataset.schema(), ()), manifest.origin)
        owners = spilled_column(pa.repeat(name, len(index)))
        return cls(
            {name: source},
            tuple(msgspec.structs.replace(s, source_keys={name: s.key}) for s in manifest.shards),
            index.set_column(SCHEMA.get_field_index(SOURCE_NAME), SOURCE_NAME, owners),
            in_folder(dataset.tables(), name),
            [(replace(problem, source=name), key) for problem, key in problems],
            name,
        )
