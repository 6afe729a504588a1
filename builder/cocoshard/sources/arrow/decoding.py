"""Values that mean nothing without their feature: a `ClassLabel`'s numbers, and `Json` text."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from cocoshard.base.errors import SourceError
from cocoshard.base.text import shown
from cocoshard.base.values import dumps, loads
from cocoshard.dataset.features import stored_features
from cocoshard.rows.arrays import is_list, with_items
from cocoshard.rows.columns import InferredType
from cocoshard.rows.labels import extend_labels
from cocoshard.sources.arrow.columns import LeafFeatures, leaf_features, plain_batch
from cocoshard.sources.arrow.fragments import Fragment

_Path = tuple[str, ...]


def decoded_batches(
    fragment: Fragment, labels: dict[_Path, list[str]]
) -> Iterator[tuple[pa.RecordBatch, LeafFeatures]]:
    """A fragment's plain batches with their JSON decoded, and the features that they then have.

    Values that no one type holds stay JSON text. To find the types, the fragment is read twice.
    Labels are numbered as in `labels`, which has the earlier fragments' names and gains new ones.
    """
    kinds: dict[_Path, InferredType] = defaultdict(InferredType)
    features: LeafFeatures | None = None
    paths: list[_Path] = []
    numbers: dict[_Path, dict[int, int]] = {}

    def parsed(path: _Path, texts: pa.Array) -> list[Any]:
        try:
            return [loads(text) if type(text) is str else text for text in texts.to_pylist()]
        except (ValueError, RecursionError) as error:
            raise SourceError(
                f"In {fragment.name}, {shown('.'.join(path))} has the feature Json and a value "
                f"that is not JSON ({error}). Mend it, or cast the column to text."
            ) from None

    def surveyed(path: _Path, texts: pa.Array) -> pa.Array:
        kinds[path].add(parsed(path, texts))
        return texts

    def typed(path: _Path, texts: pa.Array) -> pa.Array:
        kind = kinds[path].type_with_text()
        return pa.array([_fitted(value, kind) for value in parsed(path, texts)], kind)

    def renumbered(path: _Path, own: pa.Array) -> pa.Array:
        coded = own.dictionary_encode()
        new = [numbers[path].get(n, n) for n in coded.dictionary.to_pylist()]
        return pa.array(new, own.type).take(coded.indices)

    def changed(batch: pa.RecordBatch, paths: Collection[_Path], change: Callable[..., Any]) -> Any:
        rows = _changed(batch.to_struct_array(), (), paths, change)
        return pa.RecordBatch.from_struct_array(rows)

    for given in filter(len, fragment.batches()):
        if features is None:
            features = fragment.features | leaf_features(stored_features(given.schema))
            paths += (path for path, own in features.items() if own.get("_type") == "Json")
            features = {path: own for path, own in features.items() if path not in paths}
            for own in filter(len, fragment.batches() if paths else ()):
                changed(plain_batch(own, fragment.name), paths, surveyed)
            for path, own in features.items():
                if names := list(map(str, own.get("names") or ())):
                    known = labels[path] = list(extend_labels(labels.get(path, names), names))
                    features[path] = own | {"names": known}
                    if known[: len(names)] != names:
                        numbers[path] = dict(enumerate(map(known.index, names)))
        batch = changed(plain_batch(given, fragment.name), paths, typed)
        yield changed(batch, numbers, renumbered), features


def _changed(
    array: pa.Array, path: _Path, paths: Collection[_Path], change: Callable[..., pa.Array]
) -> pa.Array:
    """An array with the values that these paths lead to changed."""
    if not any(own[: len(path)] == path for own in paths):
        return array
    if is_list(array.type):
        return with_items(array, _changed(array.flatten(), path, paths, change))
    if pa.types.is_struct(array.type):
        members = zip(array.type.names, array.flatten(), strict=True)
        arrays = [_changed(own, (*path, name), paths, change) for name, own in members]
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(arrays, array.type.names, mask=mask)
    return change(path, array)


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if is_list(kind):
        return [_fitted(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {member.name: _fitted(value.get(member.name), member.type) for member in kind}
    return dumps(value) if kind == pa.string() and type(value) is not str else value


def unquoted(value: Any) -> Any:
    """A value with the lists and objects parsed that are JSON text in it."""
    if type(value) is str and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return loads(value)
    if type(value) is dict:
        return {key: unquoted(item) for key, item in value.items()}
    return list(map(unquoted, value)) if type(value) is list else value
