"""What a location means: its store or its repo on the Hub, and the options that go to it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.text import flag, shown
from cocoshard.storage.local import LocalStore
from cocoshard.storage.remote import FtpStore, HubFolder, RemoteStore, SftpStore
from cocoshard.storage.store import Store

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
FILE_SUFFIXES = (".zip", ".json", ".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".yaml", ".yml")


def path_text(location: object) -> str:
    """A location as text. Anything but a path or a URL is a usage error."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"Give a path or a URL, and not {shown(location, 40)}.")
    return str(os.fspath(location))


def protocol_of(location: PathLike) -> str:
    """The scheme of a URL in lower case, or "file" for a place on this machine."""
    match = re.match(r"([a-zA-Z][\w+.:-]+?)://", path_text(location))
    return match[1].lower() if match and match[1].lower() != "local" else "file"


def is_hub_url(location: PathLike) -> bool:
    return protocol_of(location) == "hf" and not path_text(location).startswith("hf://buckets/")


def _require_no_ssh_chain(url: str) -> None:
    if re.search("::(sftp|ssh)://", url, re.IGNORECASE):
        raise UsageError(f"fsspec would trust any host for {url}. Give the sftp:// URL alone.")


def file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """A file's fsspec client and its path there. `options` are by protocol."""
    from fsspec.core import url_to_fs

    _require_no_ssh_chain(url)
    if _KINDS.get(protocol := protocol_of(url)) == "sftp":
        from cocoshard.storage.ssh import connect

        return connect(url, options.get(protocol, {}))
    fs, path = url_to_fs(url, **options)
    return fs, path


def open_store(location: PathLike, storage_options: StorageOptions = None) -> Store:
    """The store of a folder. No connection is made until it is used."""
    url = path_text(location)
    protocol = protocol_of(url)
    if protocol == "file":
        return LocalStore(_local_path(url))
    _require_no_ssh_chain(url)
    store_class = HubFolder if is_hub_url(url) else _store_class(_KINDS.get(protocol, ""))
    return store_class(url, options_for(protocol, storage_options))


def _store_class(kind: str) -> type[RemoteStore]:
    if kind == "s3":
        from cocoshard.storage.s3 import S3Store  # Its clients are slow to import.

        return S3Store
    if kind in ("gcs", "azure"):
        from cocoshard.storage.buckets import AzureStore, GcsStore

        return GcsStore if kind == "gcs" else AzureStore
    return {"sftp": SftpStore, "ftp": FtpStore}.get(kind, RemoteStore)


def _local_path(location: str) -> str:
    """The path of a file URL, in which `%20` is a space unless a file has `%20` in its name."""
    path, is_url = re.subn(r"(?i)^(file|local)://(localhost(?=/))?(/(?=[a-z]:/))?", "", location)
    first_escaped = re.match(r"[^%]*%[^/]*", path)
    if not (is_url and first_escaped) or os.path.lexists(first_escaped[0]):
        return path
    return unquote(path, errors="surrogateescape")


def open_parent(location: PathLike, storage_options: StorageOptions = None) -> tuple[Store, str]:
    """The store of the folder that holds a file, and the file's name in it."""
    url = os.fspath(location)
    if protocol_of(url) == "file":
        folder, name = os.path.split(open_store(url).url)
        return LocalStore(folder), name
    folder, _, name = url.rstrip("/").rpartition("/")
    if folder.endswith(":/"):  # The file is at the root, as in memory://a.zip.
        folder += "/"
    return open_store(folder, storage_options), name


class _SharedSession:
    """Wraps an `AioSession`, which cannot be copied, so that every copy is the same one."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._session, name)

    def __deepcopy__(self, _memo: object) -> "_SharedSession":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be sent to another process")

    def __repr__(self) -> str:  # fsspec finds a client to reuse by its options' text.
        return repr(self._session)


def copyable(options: StorageOptions) -> dict[str, Any]:
    """Options that survive `datasets`, which deep-copies them and adds a key that s3fs refuses."""
    copy = dict(options or {})
    if copy.get("session") is not None and not isinstance(copy["session"], _SharedSession):
        copy["session"] = _SharedSession(copy["session"])
    return copy


def is_single_file(location: PathLike) -> bool:
    """Whether a location is a download, an archive or a JSON file, and so not a folder."""
    if protocol_of(location) == "file":
        return os.path.isfile(open_store(location).url)
    is_download = protocol_of(location) in ("http", "https")
    return is_download or os.fspath(location).lower().endswith(FILE_SUFFIXES + TAR_SUFFIXES)


# The kind of store that each protocol names.
_KINDS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("sftp", "ssh"), "sftp"),
    "ftp": "ftp",
    "hf": "hf",
}
# The options that each kind's client is known to take. Any other goes to every store but the Hub.
_OPTION_NAMES = {
    "s3": "key secret token anon profile session endpoint_url use_ssl client_kwargs config_kwargs "
    "s3_additional_kwargs requester_pays username password",
    "gcs": "token project access endpoint_url consistency session_kwargs requester_pays",
    "azure": "account_name account_key account_host connection_string credential sas_token anon "
    "client_id client_secret tenant_id",
    "sftp": "username password port pkey key_filename passphrase look_for_keys allow_agent "
    "host_key_policy",
    "ftp": "username password port acct tls encoding",
}
_KNOWN_OPTIONS = set(" ".join(_OPTION_NAMES.values()).split())
_AWS_LOGINS = {"key", "secret", "username", "profile", "session", "client_kwargs"}


def options_for(protocol: str, storage_options: StorageOptions) -> dict[str, Any]:
    """The storage options for one store, so that none gets another's secret.

    They are those under the store's own name, as in `s3.key`, and the plain ones for its kind.
    """
    kind, plain, own = _KINDS.get(protocol, protocol), {}, dict[str, Any]()
    for name, value in (storage_options or {}).items():
        if name not in _KINDS or not isinstance(value, Mapping):
            plain[name] = value
        elif _KINDS[name] == kind:
            own.update(value)
    if kind == "hf":
        return own | ({"token": token} if (token := token_in(plain)) and "token" not in own else {})
    if str(plain.get("token")).startswith("hf_"):
        del plain["token"]
    if kind not in _OPTION_NAMES:
        # A chain such as `simplecache::s3://` finds its parts' options by their names.
        return {n: v for n, v in (storage_options or {}).items() if n in plain or n in protocol}
    foreign = _KNOWN_OPTIONS - set(_OPTION_NAMES[kind].split())
    # S3's `token` comes with a key, and Google's alone.
    is_for_aws = bool(_AWS_LOGINS & plain.keys())
    if kind == "s3" and not is_for_aws:
        foreign.add("token")
    elif kind == "gcs" and is_for_aws:
        foreign |= {"token", "endpoint_url"}
    elif kind == "gcs" and "endpoint_url" in plain and "token" not in plain | own:
        raise UsageError(
            "The storage option endpoint_url may be meant for S3, and would get your Google "
            "credentials. Write it as s3.endpoint_url or gs.endpoint_url."
        )
    if kind == "s3" and "key" in plain:
        foreign |= {"username", "password"}
    return {name: value for name, value in plain.items() if name not in foreign} | own


_HUB_PREFIX = "hf://datasets/"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?/?", re.ASCII
)
_FILE_ENDINGS = (".json", ".zip", ".tar", ".gz", ".tgz", ".parquet", ".arrow")


@dataclass(frozen=True)
class HubAddress:
    """A dataset repo on the Hub, and perhaps a branch, tag or commit of it."""

    repo_id: str
    revision: str | None = None
    # Written as ORG/NAME, and so perhaps a mistyped path.
    is_guess: bool = False

    @property
    def url(self) -> str:
        at = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{_HUB_PREFIX}{self.repo_id}{at}"


def find_address(location: PathLike) -> HubAddress | None:
    """The repo to read, or None for any other place, a file or folder inside a repo included."""
    if not isinstance(location, str):
        return None
    if location.startswith(_HUB_PREFIX):
        return _parse_address(location.removeprefix(_HUB_PREFIX))
    is_local = os.path.lexists(location.partition("/")[0]) or location.endswith(_FILE_ENDINGS)
    return None if is_local else _parse_address(location, is_guess=True)


def destination(location: PathLike) -> HubAddress:
    """The repo to write. Any other location is a usage error."""
    text = os.fspath(location)
    if address := _parse_address(text.removeprefix(_HUB_PREFIX)):
        return address
    if re.match(r"(?!hf:|https?:)\w+://", text):
        raise UsageError(
            f"{text} is not a repo on the Hub, such as ORG/NAME. To copy a dataset there, run: "
            f"{flag('cocoshard build DATASET', text)}"
        )
    raise UsageError(
        f"{shown(text)} does not name a dataset repo. Write it as {_HUB_PREFIX}ORG/NAME, with "
        "letters, digits and single '-', '_' or '.' in each name, and no folder after it."
    )


def _parse_address(text: str, is_guess: bool = False) -> HubAddress | None:
    match = _REPO.fullmatch(text)
    if not match or re.search(r"--|\.\.|\.git$", match["repo"]):
        return None
    return HubAddress(match["repo"], match["revision"] and unquote(match["revision"]), is_guess)


def token_in(storage_options: StorageOptions) -> str | None:
    """The Hub's token, or None to leave the choice to HF_TOKEN or the saved login."""
    options = storage_options or {}
    # S3 and Google Cloud have a `token` too, which must not be sent to the Hub.
    own = options.get("hf") or (options if str(options.get("token")).startswith("hf_") else {})
    if not isinstance(own, Mapping) or "endpoint" in own:
        raise UsageError(
            "The Hub's only storage option is hf.token. Set HF_ENDPOINT to use another server."
        )
    return own.get("token")
