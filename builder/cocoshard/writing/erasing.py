"""Taking pictures out of every version, with their names, labels and cells."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from cocoshard.base.errors import DamageError
from cocoshard.base.options import concealed_name
from cocoshard.base.problems import Note, Problem, Problems
from cocoshard.base.values import dumps, id_text
from cocoshard.dataset import paths
from cocoshard.dataset.history import VersionStore
from cocoshard.dataset.integrity import damaged_files, require_whole
from cocoshard.dataset.manifest import COVERED_PROBLEMS, File, History, Manifest, Shard, checksum
from cocoshard.dataset.opening import Assembled, Dataset
from cocoshard.dataset.row_index import decode_index
from cocoshard.dataset.sources import covered_in
from cocoshard.dataset.stored_rows import StoredRows
from cocoshard.dataset.transaction import Transaction
from cocoshard.dataset.versions import lost_file_error
from cocoshard.rows.columns import SOURCE_NAME
from cocoshard.rules.lasting import Picture, Rules
from cocoshard.rules.withdrawing import Names, tables_without
from cocoshard.storage.local import LocalStore
from cocoshard.storage.store import Store
from cocoshard.writing.shards import ShardResult, encode_again

_OUT_OF_REACH = (
    "The erased pictures are in no version of this dataset. Out of its reach are the sources' own "
    "files, exports and previews, backups, a bucket's own versions, and the cache of `datasets`. "
    "A copy erases them at its next `build`, and a repo on the Hub with `push --squash`."
)


class Eraser:
    """Gives each version of a dataset without some pictures."""

    def __init__(
        self, last: Dataset, pictures: Sequence[Picture], folder: str, allow_loss: bool, note: Note
    ) -> None:
        """The new files of each version in turn go in a local `folder`."""
        self._last, self._pictures, self._folder = last, pictures, LocalStore(folder)
        self._allow_loss, self._note = allow_loss, note
        self._hashes = pa.array([bytes.fromhex(own.content) for own in pictures], pa.binary(16))
        self._rows = pa.concat_tables(map(self._erased_in, last.every_index()))
        others = last.row_index.filter(pc.invert(self._is_erased(last.row_index)))
        self._names = Names(_names_in(self._rows), _names_in(others))
        # By what it is made from, each shard as it is to be.
        self._shards: dict[str, tuple[Shard, pa.Table, bytes | None]] = {}

    def _is_erased(self, index: pa.Table) -> pa.ChunkedArray:
        return pc.is_in(index["image_hash"], self._hashes)

    def _erased_in(self, index: pa.Table) -> pa.Table:
        return index.filter(self._is_erased(index))

    def next_commit(self, transaction: Transaction, manifest: Manifest) -> Manifest:
        """The commit whose rows lack the pictures, with no other word of them. It comes first."""
        # A damaged file of the history may have them, and cannot be looked into.
        files = (self._last.manifest.history or History()).files()
        if lost := damaged_files(self._last.store, files):
            if not self._allow_loss:
                raise lost_file_error(self._last.store, *next((f.path, v) for f, v in lost.items()))
            transaction.damaged.update(lost)
        self._note(_OUT_OF_REACH)
        attachments = dict(manifest.attachments)
        for kind, data in self._texts(transaction.staged_version(manifest)).items():
            attachments[kind] = transaction.attach(kind, _ending(attachments[kind]), data)
        self._next = self._manifest(replace(manifest, attachments=attachments))
        self._files = {file.path: file for file in self._next.files()}
        return self._next

    def version(self, dataset: Dataset) -> Dataset | None:
        """An earlier version, which can be read until the next call. A damaged one can only go."""
        number, rest, why = dataset.manifest.generation, None, "had no other picture"
        try:
            rest = self._version(dataset)
        except DamageError as error:
            why = "was damaged"
            if not self._allow_loss:
                raise DamageError(
                    f"Version {number} is damaged, so nothing was erased. With --allow-loss that "
                    f"version goes. {error}"
                ) from None
        if rest is None:
            self._note(f"Version {number} {why}, and is gone, with any tag of it.")
        return rest

    def _version(self, dataset: Dataset) -> Dataset | None:
        self._folder.delete_folder("shards")
        manifest, places = dataset.manifest, dict[str, tuple[Store, str]]()
        first = next(shard for shard in manifest.shards if shard.rows)
        shards, parts, texts = [], {}, dict[str, bytes | None]()
        for shard in manifest.shards:
            index = dataset.index_of(shard)
            if len(self._erased_in(index)):
                is_first = shard is first
                shard, index, sheet = self._shard(dataset, shard, is_first, places)
                texts |= {"contact-sheet": sheet} if is_first else {}
            if shard.rows:
                shards.append(shard)
                parts[shard.split, shard.label] = index
        if not shards:
            return None
        rules = Rules.of(dataset).erasing(self._pictures, self._next.rules_made)
        texts |= {"pictures": msgspec.json.encode(rules.pictures), **self._texts(dataset)}
        attachments = dict(manifest.attachments)
        for kind, data in texts.items():
            ending = _ending(attachments.pop(kind)) if kind in attachments else "json"
            if data is not None:
                path = paths.attachment_path(kind, ending, self._next.generation, checksum(data))
                attachments[kind] = File(path, len(data), checksum(data))
                self._folder.write(f"shards/{kind}", data)
                places[path] = self._folder, f"shards/{kind}"
        manifest = replace(
            manifest, shards=tuple(shards), attachments=attachments, **rules.fields()
        )
        store = VersionStore(dataset.store, places)
        return Assembled(
            store, self._manifest(manifest), lambda s: parts[s.split, s.label], dataset
        )

    def _shard(
        self, dataset: Dataset, shard: Shard, is_first: bool, places: dict[str, tuple[Store, str]]
    ) -> tuple[Shard, pa.Table, bytes | None]:
        """A shard without the erased rows, its row index, and its contact sheet if it is first."""
        form = dataset.manifest.main_format
        old = shard.files[form]
        if (key := f"{old.path} {shard.claims} {is_first}") not in self._shards:
            require_whole(dataset.store, old)
            stays = pc.invert(self._is_erased(dataset.index_of(shard))).to_numpy()

            def batches() -> Iterator[pa.RecordBatch]:
                start = 0
                for batch in dataset.batches(shard):
                    yield from filter(len, [batch.filter(stays[start : start + len(batch)])])
                    start += len(batch)

            Path(folder := self._folder.locate(f"shards/{len(self._shards)}")).mkdir(parents=True)
            count, number = int(stays.sum()), self._next.generation
            result = encode_again(
                dataset, shard, batches(), number, folder, count if is_first else 0
            )
            self._shards[key] = self._placed(result, folder, places)
        new, index, sheet = self._shards[key]
        return replace(new, key=shard.key, source_keys=shard.source_keys), index, sheet

    def _placed(
        self, result: ShardResult, folder: str, places: dict[str, tuple[Store, str]]
    ) -> tuple[Shard, pa.Table, bytes | None]:
        shard, index = result.shard, decode_index(result.index or b"")
        for name, file in (*shard.files.items(), ("claims", shard.claims)):
            if file and file.path not in self._files:
                self._files[file.path] = file
                places[file.path] = LocalStore(folder), name
        # Files of one name have the same rows, and the first is the one that is stored.
        files = {form: self._files[file.path] for form, file in shard.files.items()}
        first_id = type(shard.first_id)(index["image_id"][0].as_py()) if shard.rows else 0
        return replace(shard, files=files, first_id=first_id), index, result.sheet

    def _texts(self, dataset: Dataset) -> dict[str, bytes]:
        """Those of a version's attachments that change."""
        erased = self._erased_in(dataset.row_index)
        ids = pc.coalesce(erased["source_image_id"], erased["image_id"]).to_pylist()
        splits, owners = erased["source_split"].to_pylist(), erased[SOURCE_NAME].to_pylist()
        images, sharing = set(zip(splits, ids, owners, strict=True)), covered_in(self._rows)

        def without_theirs(problems: Problems, sources: Any = ()) -> bytes:
            def is_theirs(p: Problem) -> bool:
                is_named = self._names.is_named_by(p, not p.file.endswith(".json"))
                return bool(
                    is_named or (p.split, p.image_id, p.source) in images or p.source in sources
                )

            stored = (pair for pair in problems.stored() if not is_theirs(pair[0]))
            return b"".join(Problems.of_stored(stored).file_blocks())

        # Nothing tells which image of another source an overridden problem was about.
        covered = without_theirs(Problems.parse(dataset.covered_problems().splitlines()), sharing)
        texts = {
            "tables": dumps(tables_without(dataset.tables(), self._names)).encode(),
            "problems": without_theirs(dataset.problem_log()),
            COVERED_PROBLEMS: covered,
            "groups": dumps(self._groups(dataset), sort_keys=True).encode(),
        }
        old = dataset.manifest.attachments
        return {
            k: data for k, data in texts.items() if k in old and old[k].checksum != checksum(data)
        }

    def _groups(self, dataset: Dataset) -> dict[str, str]:
        """The splits of the groups that some other row is of."""
        groups, manifest = dict(dataset.groups().items()), dataset.manifest
        header = manifest.splitting.group_by or ""
        column = manifest.origin.table_columns.get(header) or header
        gone = {key for key in groups if key.startswith("image:") and self._names.is_in(key)}
        if groups and column in manifest.features and "names" not in manifest.features[column]:
            stays = pc.invert(self._is_erased(dataset.row_index)).to_numpy()
            batches = StoredRows.of(dataset).take(np.flatnonzero(stays)).batches([column])
            values = (v for own in batches for v in msgspec.to_builtins(own[column].to_pylist()))
            there = {f"group:{id_text(value).strip()}" for value in values}
            gone |= {key for key in groups if key.startswith("group:")} - there
        return {key: split for key, split in groups.items() if key not in gone}

    def _manifest(self, manifest: Manifest) -> Manifest:
        """A manifest whose notes and conditions do not have the names."""

        def cleared(value: Any, key: str = "") -> Any:
            if isinstance(value, dict):
                is_kept = key in ("features", "former_features")
                inner = {k: cleared(v, key if key == "where" else k) for k, v in value.items()}
                return value if is_kept else inner
            if isinstance(value, list | tuple):
                items = [own for own in value if not (key == "notes" and self._names.is_in(own))]
                return [cleared(own, key) for own in items]
            is_name = key == "where" and isinstance(value, str) and self._names.is_in(value)
            return concealed_name(value) if is_name else value

        return msgspec.convert(cleared(msgspec.to_builtins(manifest)), Manifest)


def _ending(file: File) -> str:
    return file.path.rpartition(".")[2]


def _names_in(index: pa.Table) -> Iterator[str]:
    return (name for own in ("file_name", "path") for name in index[own].drop_null().to_pylist())
