"""The options that stay with a source, so that a later `add` of it need not repeat them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import msgspec

from cocoshard.base.errors import without_secrets
from cocoshard.base.options import AnySource, Curation, SourceKeywords, SourceOptions
from cocoshard.base.values import dumps, loads
from cocoshard.dataset.manifest import StoredSourceOptions, converted
from cocoshard.dataset.opening import Dataset
from cocoshard.dataset.upgrading import without_merged_columns
from cocoshard.sources.origin import UNNAMED
from cocoshard.storage.locations import protocol_of

# Those that name files. The others are stored as they are.
_PATHS = ("annotations", "images", "metadata")


def recall(
    dataset: Dataset | None, name: str | None, source: AnySource, given: Mapping[str, Any]
) -> tuple[SourceOptions, dict[str, Any]]:
    """How to read a source of this name, and the options to remember with it.

    Each keyword that is `given` takes the place of its own earlier value.
    """
    folder = _folder_of(source)
    earlier = _earlier(dataset, name, folder)
    parsed = _parsed(given)
    options = _with_paths(earlier, partial(_located, folder=folder)) | parsed
    stored = earlier | _with_paths(parsed, partial(_relative, folder=folder))
    if where := msgspec.convert(stored, Curation).concealed().where:
        stored["where"] = loads(msgspec.json.encode(where))
    curation = msgspec.convert(options, Curation)
    reading = replace(
        converted(msgspec.convert(options, StoredSourceOptions), SourceOptions),
        curation=(curation,) if curation else (),
        source_storage_options=given.get("source_storage_options"),
    )
    return reading, {key: value for key, value in stored.items() if value}


def _earlier(dataset: Dataset | None, name: str | None, folder: str | None) -> dict[str, Any]:
    if dataset is None:
        return {}
    manifest = dataset.manifest
    for source in manifest.sources:
        if source.name == name and source.options is not None:
            return source.options
    origins = {own or origin.name or UNNAMED: origin for own, origin in manifest.origins.items()}
    if name not in origins:
        return {}
    # `build` and format 2 record a file that lay outside the source as if it were inside.
    origin = origins[name]
    options = msgspec.to_builtins(origin.options)
    for key in _PATHS:
        paths = (
            [options[key]] if type(options[key]) is str else [p["path"] for p in options[key] or ()]
        )
        if not all(folder and os.path.exists(os.path.join(folder, path)) for path in paths):
            del options[key]
    own = origin.curation[0] if len(origin.curation) > origin.ruled else Curation()
    return {**options, **msgspec.to_builtins(without_merged_columns(own, manifest))}


def _parsed(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that have a value, checked and as JSON, without those that may hold secrets."""
    options = SourceOptions.parse(cast(SourceKeywords, keywords))
    parsed = msgspec.to_builtins(converted(options, StoredSourceOptions))
    parsed |= msgspec.to_builtins(msgspec.structs.asdict(Curation.parse(keywords)))
    given = {k: v for k, v in keywords.items() if v is not None and k != "source_storage_options"}
    return dict(loads(dumps({name: parsed.get(name, value) for name, value in given.items()})))


def _with_paths(options: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    changed = dict(options)
    for name in _PATHS:
        if isinstance(value := options.get(name), str):
            changed[name] = change(value)
        elif value:
            changed[name] = [item | {"path": change(item["path"])} for item in value]
    return changed


def _folder_of(source: AnySource) -> str | None:
    """The folder that a local source is, or lies in."""
    if not isinstance(source, str | os.PathLike) or protocol_of(source) != "file":
        return None
    path = os.path.abspath(os.path.expanduser(source))
    return path if os.path.isdir(path) else os.path.dirname(path)


def _relative(path: str, folder: str | None) -> str:
    """A dataset names no absolute path and holds no secret."""
    if protocol_of(path) != "file":
        return without_secrets(path)
    whole = os.path.abspath(os.path.expanduser(path))
    if not (os.path.exists(whole) or os.path.isabs(path)):  # It lies inside the source.
        return path
    return (
        os.path.relpath(whole, folder).replace(os.sep, "/") if folder else os.path.basename(whole)
    )


def _located(path: str, folder: str | None) -> str:
    whole = (
        os.path.normpath(os.path.join(folder, path))
        if folder and protocol_of(path) == "file"
        else ""
    )
    return whole if os.path.exists(whole) else path
