"""`--scrub`: rows, tables and problems without GPS data and without home folders' paths."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cocoshard.base.problems import Problem
from cocoshard.base.values import Record, dumps, loads
from cocoshard.rows.arrays import with_columns
from cocoshard.rows.claims import CLAIMS
from cocoshard.rows.gps import without_gps
from cocoshard.rows.records import RowExtra
from cocoshard.rows.restore import source_image

GPS, HOME = "gps", "home"

# A path may be written in JSON, with its slashes escaped, or in a URL.
_SLASH = r"(?:\\{1,8}/?|/|%2[Ff]|%5[Cc])"
_LETTER = r"""(?:\\u[0-9a-f]{4}|(?!%2[Ff]|%5[Cc])[^\s\\/:*?"'<>|,;\0])"""
_FOLDER = rf"(?:{_SLASH}{_LETTER}{{1,64}})"
_UP = rf"(?:(?:\.\.{_SLASH})*\.\.)?"
# It starts where a path does, since a dataset or a web site may have a folder called `home`.
# ASCII is negated because the range of all other characters takes 20 ms to compile.
_HOME = re.compile(
    rf"""(?<![\w/\\.%~-]) (?<![^\x00-\x7f])
    (?:file:/{{0,3}}(?=[A-Za-z]:|/) | \\+\?\\+ | /(?=[A-Za-z]:))?
    (?: [A-Za-z](?::|%3[Aa]){_SLASH}+(?i:Users|Documents\ and\ Settings)
      | (?:/Volumes/[^/\n]{{1,64}} | {_UP}{_FOLDER}{{0,3}}?){_SLASH}Users
      | (?:\\+wsl{_LETTER}*{_FOLDER} | {_UP}{_FOLDER}??){_SLASH}home\d?
    ){_SLASH}+
    (?: {_LETTER}+(?:[ ']{_LETTER}+){{0,3}}(?={_SLASH}) | {_LETTER}+ )""",
    re.ASCII | re.VERBOSE,
)
# Text that has none of these needs no closer look. The last two may hide a path or a picture.
_HINT = "(?i)users|home|documents and settings|base64|imageData"
_HINTED = re.compile(_HINT + r"|\x00")
_INNER_IMAGE = re.compile(r'("imageData"\s*:\s*)("[^"]+")')
# Rows are paired with their records by these.
_IDS = ("image_id", "id", "ids", "category_id", "caption_ids")


class Scrubber:
    """Scrubs values, and keeps count of what it met in them."""

    def __init__(self) -> None:
        # How many pictures had coordinates, and how many texts a home folder; and the last such.
        self.found = Counter[str]()
        self.last_home = ""

    def rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows scrubbed. A changed picture is still known by its original's hash."""
        columns = {}
        for name in batch.schema.names:
            if name != CLAIMS and any(_suspects(batch[name], name)):
                old = batch[name].to_pylist()
                if (new := [self._cell(value, name) for value in old]) != old:
                    columns[name] = new
        if "image" in columns:
            columns["extra"] = extras = columns.get("extra") or batch["extra"].to_pylist()
            files = batch["image"].field("bytes").to_pylist()
            for row, (data, image) in enumerate(zip(files, columns["image"], strict=True)):
                if data and data != image["bytes"]:
                    extra = RowExtra.parse(extras[row])
                    if not (extra.original or extra.unscrubbed):
                        original = source_image(data, extra.exif)
                        extra.unscrubbed = len(original), xxhash.xxh3_128_hexdigest(original)
                    extra.exif = None
                    extras[row] = extra.encode()
        return with_columns(batch, columns) if columns else batch

    def row(self, row: Record) -> Record:
        """Return a row of Python values scrubbed."""
        return {name: self._cell(value, name) for name, value in row.items()}

    def _cell(self, value: Any, name: str) -> Any:
        if type(value) is list:
            return [self._cell(item, name) for item in value]
        if type(value) is dict:
            return {key: self._cell(item, key) for key, item in value.items()}
        if name == "extra" and type(value) is str:
            with suppress(ValueError):  # A column of the source's may have this name too.
                before = self.found[HOME], dumps(old := loads(value), sort_keys=True)
                new = dumps(self.value(old), sort_keys=True)
                return value if (self.found[HOME], new) == before else new
        return value if name in _IDS else self.value(value)

    def value(self, value: Any) -> Any:
        """Return a JSON value scrubbed, with the copies of files that are in it."""
        if type(value) is str:
            return self._text(value)
        if type(value) is bytes:
            value, has_coordinates = without_gps(value)
            self.found[GPS] += has_coordinates
        elif type(value) is list:
            return list(map(self.value, value))
        elif type(value) is dict:
            if "path" in value and type(value.get("text", value.get("base64"))) is str:
                with suppress(ValueError, TypeError):  # It only looks like a kept file.
                    return self._kept_file(value)
            return {self.value(k): v if k in _IDS else self.value(v) for k, v in value.items()}
        return value

    def problem(self, problem: Problem) -> Problem:
        return Problem(**self.value(vars(problem)) | {"id": self._text(problem.id)})

    def _text(self, text: str) -> str:
        if not _HINTED.search(text):
            return text
        text = _INNER_IMAGE.sub(self._inner_image, text)
        if found := _HOME.search(text):
            self.found[HOME] += 1
            self.last_home = found[0]
        return _HOME.sub("~", text) if found else text

    def _inner_image(self, found: re.Match[str]) -> str:
        """LabelMe's `imageData`, where that is not the row's own picture."""
        with suppress(ValueError):
            start, comma, text = loads(found[2]).rpartition(",")
            if (new := self.value(old := base64.b64decode(text))) != old:
                return found[1] + dumps(start + comma + base64.b64encode(new).decode())
        return found[0]

    def _kept_file(self, kept: Record) -> Record:
        is_text = "text" in kept
        data = kept["text"].encode() if is_text else base64.b64decode(kept["base64"], validate=True)
        # Latin-1 gives back the very bytes of any encoding that has ASCII in it.
        encoding = json.detect_encoding(data) if b"\0" in data[:4] else "latin-1"
        at = kept.get("image_at", len(data))
        parts = []
        for part in (data[:at], data[at:]):
            old = part.decode(encoding, "replace")
            parts.append(part if (new := self._text(old)) == old else new.encode(encoding))
        data = b"".join(parts)
        content = (
            {"text": data.decode()} if is_text else {"base64": base64.b64encode(data).decode()}
        )
        place = {"image_at": len(parts[0])} if "image_at" in kept else {}
        return kept | content | place | {"path": self._text(kept["path"])}


def _suspects(array: pa.Array, name: str) -> Iterator[bool]:
    """For each of a column's leaves, whether scrubbing may change it."""
    kind = array.type
    if pa.types.is_struct(kind):
        for member, values in zip(kind, array.flatten(), strict=True):
            yield from _suspects(values, member.name)
    elif hasattr(array, "flatten") and pa.types.is_nested(kind):
        yield from _suspects(array.flatten(), name)
    elif kind in (pa.string(), pa.large_string()):
        yield pc.match_substring_regex(array, _HINT + r"|\\u0000").true_count > 0
    else:
        yield kind in (pa.binary(), pa.large_binary())
