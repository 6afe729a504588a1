"""Downloads and tar files, made ready once and kept in the cache while they are current."""

import filecmp
import os
import posixpath
import shutil
import stat as modes
import tarfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import IncompleteRead
from pathlib import Path
from typing import IO, Any

from cocoshard.base import limits
from cocoshard.base.errors import SourceError, StorageError
from cocoshard.base.problems import Note
from cocoshard.base.progress import progress
from cocoshard.base.text import human_size, is_unicode
from cocoshard.base.values import digest, dumps, loads
from cocoshard.base.version import VERSION
from cocoshard.files.tree import path_parts
from cocoshard.storage.faults import explained, retrying
from cocoshard.storage.store import Stat, Store

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CONDITIONS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_CHECK_SECONDS = 10


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("COCOSHARD_CACHE") or os.path.join(home, "cocoshard")


def download(url: str, note: Note) -> str:
    """The local path of what a URL holds, fetched again unless its headers show no change."""
    address = urllib.parse.urlsplit(url)
    name = (path_parts(urllib.parse.unquote(address.path)) or ["download"])[-1]
    # A query string often holds a token, which must stay out of messages.
    public = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"
    with explained("download", public), _cache_entry(digest(url), name) as path:
        if not os.path.exists(path):
            retrying(lambda: _fetch(url, public, path, {}))
            return path
        try:
            with explained("download", public):
                retrying(lambda: _refresh(url, public, path))
        except StorageError as error:
            note(f"{error} The copy that was fetched earlier is used, and may be out of date.")
        return path


def _refresh(url: str, public: str, path: str) -> None:
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = loads(_headers_file(path).read_bytes())
    # A signed URL may allow only GET, and then that is made conditional.
    with suppress(urllib.error.HTTPError):
        request = urllib.request.Request(url, method="HEAD")
        with urllib.request.urlopen(request, timeout=_CHECK_SECONDS) as reply:
            if known and known == _validators(reply):
                return
            known = {}
    _fetch(url, public, path, known)


def _fetch(url: str, public: str, path: str, known: dict[str, str]) -> None:
    conditions = {asked: known[header] for header, asked in _CONDITIONS.items() if header in known}
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, headers=conditions), timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == 304 and known:
            return
        if error.code >= 500 or error.code == 429:
            raise
        raise StorageError(
            f"Cannot download {public}: the server answered {error.code} {error.reason}. "
            "Check the URL."
        ) from None
    size, partial = int(reply.headers.get("Content-Length") or 0), f"{path}.partial"
    with reply:
        if known and known == _validators(reply):
            return
        with open(partial, "wb") as file, progress(Path(path).name, size or None, "B") as advance:
            while block := reply.read(1 << 20):
                advance(file.write(block))
            if file.tell() < size:
                raise IncompleteRead(b"", size - file.tell())
    if os.path.exists(path) and filecmp.cmp(partial, path, shallow=False):
        os.remove(partial)  # The old copy's times tell a rebuild that nothing has changed.
    else:
        os.replace(partial, path)
    _headers_file(path).write_text(dumps(_validators(reply)))


def _validators(reply: Any) -> dict[str, str]:
    """The headers that differ when the content does; none if the server sends none."""
    found = {name: reply.headers[name] for name in _CONDITIONS if reply.headers[name]}
    return found and {**found, "Content-Length": reply.headers["Content-Length"] or ""}


def _headers_file(path: str) -> Path:
    return Path(f"{os.path.dirname(path)}.headers")


def repack_tar(store: Store, name: str, stat: Stat) -> str:
    """The local path of a zip with a tar's files: a tar cannot be read out of order."""
    location = store.locate(name)
    try:
        with (
            explained("unpack", location),
            _cache_entry(digest([VERSION, location, *stat]), f"{name}.zip") as path,
        ):
            if not os.path.exists(path):
                with store.open(name) as file, zipfile.ZipFile(f"{path}.partial", "w") as target:
                    links = _copy_files(file, target, location)
                _copy_linked(f"{path}.partial", links)
                os.replace(f"{path}.partial", path)
            return path
    except (tarfile.TarError, EOFError, zlib.error, UnicodeError) as error:
        raise SourceError(
            f"{location} is a damaged or cut-off archive ({error}). Download or pack it again."
        ) from error


def _copy_files(file: IO[bytes], target: zipfile.ZipFile, location: str) -> dict[str, str]:
    """Gives the path that each link leads to."""
    links = {}
    with (
        tarfile.open(fileobj=file, mode="r|*") as tar,
        progress(posixpath.basename(location), unit="B") as advance,
    ):
        for member in tar:
            name = _zip_name(member.name)
            if member.islnk() or member.issym():
                start = posixpath.dirname(member.name) if member.issym() else ""
                links[name] = _zip_name(posixpath.join(start, member.linkname))
            elif content := member.isfile() and tar.extractfile(member):
                is_text = posixpath.splitext(name)[1].lower() in (".json", ".jsonl", ".csv")
                limit = limits.JSON_BYTES if is_text else limits.IMAGE_BYTES
                if member.size > limit:
                    raise SourceError(
                        f"{location}/{name} unpacks to {human_size(member.size)}, past the "
                        f"limit of {limit >> 30} GiB for one file. Take it out of the archive."
                    )
                with target.open(name, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(content, copy)
                advance(member.size)
    return links


def _zip_name(name: str) -> str:
    """A name in another code page is spelled as a zip's reader would spell it."""
    name = posixpath.normpath(name)
    return name if is_unicode(name) else name.encode(errors="surrogateescape").decode("cp437")


def _copy_linked(path: str, links: dict[str, str]) -> None:
    """A link becomes a copy of its file or folder, or stays a link if the archive has neither."""
    with zipfile.ZipFile(path) as packed, zipfile.ZipFile(path, "a") as target:
        names = dict.fromkeys(packed.namelist())
        for link, goal in links.items():
            for _ in range(8):  # A link to a link.
                goal = links.get(goal, goal)
            found = [goal] if goal in names else [n for n in names if n.startswith(f"{goal}/")]
            for name in found:
                with (
                    packed.open(name) as content,
                    target.open(link + name[len(goal) :], "w", force_zip64=True) as copy,
                ):
                    shutil.copyfileobj(content, copy)
            if not found:
                dead = zipfile.ZipInfo(link)
                dead.external_attr = modes.S_IFLNK << 16
                target.writestr(dead, b"")


@contextmanager
def _cache_entry(key: str, name: str) -> Iterator[str]:
    """A path in the cache that no other process is making."""
    from filelock import FileLock

    folder = os.path.join(cache_folder(), key)
    os.makedirs(folder, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        yield os.path.join(folder, name)
