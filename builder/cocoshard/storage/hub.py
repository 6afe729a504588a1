"""A dataset repo on the Hub: its faults, its requests, and one of its commits as a store."""

import json
import logging
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, hf_hub_url
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    build_hf_headers,
    disable_progress_bars,
    enable_progress_bars,
    get_session,
    hf_raise_for_status,
)

from cocoshard.base import VERSION
from cocoshard.base.errors import CocoshardError, DatasetError, MissingFileError, StorageError
from cocoshard.base.text import listed
from cocoshard.storage.faults import causes_of, class_names, explained
from cocoshard.storage.locations import HubAddress
from cocoshard.storage.remote import ReadOnly
from cocoshard.storage.store import Stat, Store

# Seconds between attempts. Few, because newer clients retry uploads inside each attempt too.
RETRY_DELAYS = (0.5, 2.0, 5.0)
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT = 330
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_LIBRARIES = ("requests", "urllib3", "httpx", "httpcore", "http", "hf_xet")
# Xet's errors have no reply, and the status only in their text.
_XET_STATUS = re.compile(r"(?:HTTP status (?:client|server) error |\bStatus)\((\d{3})\b")
_LOG_IN = "Set HF_TOKEN, or run `hf auth login`"


class HubFault:
    """An error of the Hub's client: whether it may pass, how long to wait, and what to advise.

    `huggingface_hub` has used three HTTP libraries, and wraps their errors in its own and in plain
    `RuntimeError`s. So a fault is known by the reply or the library found among its causes.
    """

    def __init__(self, error: Exception) -> None:
        self._causes = list(causes_of(error))
        replies = (getattr(cause, "response", None) for cause in self._causes)
        self._reply: Any = next((reply for reply in replies if reply is not None), None)
        self.status: int | None = getattr(self._reply, "status_code", None)
        self._headers = getattr(self._reply, "headers", {})
        if self.status is None and (said := _XET_STATUS.search(str(self._causes[-1]))):
            self.status = int(said[1])

    def is_a(self, name: str) -> bool:
        return name in class_names(self._causes[0])

    @property
    def is_the_hubs(self) -> bool:
        """Whether the Hub or the network is at fault, as opposed to this machine or a bug."""
        if isinstance(self._causes[0], CocoshardError):
            return False
        return any(
            type(cause).__module__.startswith(_LIBRARIES)
            or isinstance(cause, ConnectionError | TimeoutError | json.JSONDecodeError)
            # Xet's errors, and the refusal of a file in an LFS batch, have no type of their own.
            or type(cause) in (RuntimeError, ValueError)
            for cause in self._causes
        ) or (self.status is not None)

    @property
    def may_pass(self) -> bool:
        if self.status is not None:
            return self.status in _PASSING and self._asked_wait() <= _LONGEST_WAIT
        return not self.is_a("OfflineModeIsEnabled") and type(self._causes[0]) is not ValueError

    def wait(self, delay: float) -> None:
        time.sleep(max(delay, self._asked_wait()))

    def _asked_wait(self) -> int:
        """The seconds that the reply asks the client to wait."""
        if self.status not in (429, 503):
            return 0
        match = re.fullmatch(r"(\d+)", self._headers.get("Retry-After", ""))
        if self.status == 429:
            match = match or re.search(r"\bt=(\d+)", self._headers.get("RateLimit", ""))
        return int(match[1]) if match else 0

    def advice(self, has_token: bool) -> str:
        detail = self._detail()
        if self.is_a("OfflineModeIsEnabled"):
            return "HF_HUB_OFFLINE is set. Unset it."
        if self.is_a("RevisionNotFoundError"):
            return "it has no such branch, tag or commit. Check the part after the @."
        if self.is_a("GatedRepoError"):
            return f"it is gated. Ask for access on its page. {_LOG_IN}."
        if self.status == 401 and not has_token:
            hidden = "it does not exist, or " if self.is_a("RepositoryNotFoundError") else ""
            return f"{hidden}a token is needed and none was found. {_LOG_IN}."
        if self.status == 401:
            return f"the Hub refused the token ({detail}). {_LOG_IN}, with a valid one."
        if self.is_a("RepositoryNotFoundError"):
            return "it does not exist, or the token may not see it. Check the name and the token."
        if self.status == 403:
            return (
                f"permission denied ({detail}). Check the name, the account's storage quota, and "
                "that the token has the access needed: a push needs write access."
            )
        if self.status == 429:
            when = f"in {seconds:,} seconds" if (seconds := self._asked_wait()) else "later"
            return f"the Hub's rate limit was reached ({detail}). Run the command again {when}."
        if self.status in _PASSING:
            return f"the Hub is failing (HTTP {self.status}). Run the command again later."
        if self.status is None and self.may_pass:
            return (
                f"the connection to the Hub failed ({detail}). "
                "Check the network, and run the command again."
            )
        return f"the Hub refused ({detail}). Run the command again once that is mended."

    def _detail(self) -> str:
        messages = (getattr(cause, "server_message", None) for cause in self._causes)
        said = self._headers.get("X-Error-Message") or next(filter(None, messages), None)
        # Not the client's text where there is a reply: it quotes signed upload URLs.
        text = said or (f"HTTP {self.status}" if self.status else str(self._causes[-1]))
        return " ".join(str(text).split()).rstrip(".")[:300] or type(self._causes[-1]).__name__


T = TypeVar("T")
Operation = CommitOperationAdd | CommitOperationDelete

_TIMEOUT = 60
_GUESS_TIMEOUT = 5
# A row group's small columns lie side by side, and one request should get them all.
_READ_AHEAD = 1 << 20


class Head(NamedTuple):
    """The latest commit of a repo or a branch, and what else the Hub says of the repo."""

    commit: str
    private: bool
    file_count: int


class UnsettledCommitError(Exception):
    """The branch has moved, or the reply was lost. Only a new look at the repo tells the state."""

    def __init__(self, message: str, fault: HubFault) -> None:
        super().__init__(message)
        self.fault = fault


class Repo:
    """The requests that cocoshard makes of one dataset repo, repeated and explained."""

    def __init__(self, address: HubAddress, token: str | None) -> None:
        self.address, self.token = address, token
        self._api = HfApi(token=token, library_name="cocoshard", library_version=VERSION)
        self._where: dict[str, Any] = {"repo_id": address.repo_id, "repo_type": "dataset"}

    @property
    def page(self) -> str:
        return f"{self._api.endpoint}/datasets/{self.address.repo_id}"

    def head(self) -> Head:
        """Look the repo up. Raises `MissingFileError` if it is absent, or hidden from the token."""
        repo_id, revision, is_guess = astuple(self.address)
        timeout = _GUESS_TIMEOUT if is_guess else _TIMEOUT
        request = partial(self._api.dataset_info, repo_id, revision=revision, timeout=timeout)
        # A mistyped path must not wait for a network that is not there.
        info = self._call("open", request, is_patient=not is_guess)
        return Head(str(info.sha), bool(info.private), len(info.siblings or ()))

    def entries(self, commit: str, folder: str) -> dict[str, Stat | None]:
        """What is directly in a folder, with None for a subfolder."""

        def list_all() -> dict[str, Stat | None]:
            found = self._api.list_repo_tree(path_in_repo=folder, revision=commit, **self._where)
            try:
                return {
                    e.path: Stat(e.size, e.blob_id) if isinstance(e, RepoFile) else None
                    for e in found
                }
            except Exception as error:
                if HubFault(error).is_a("EntryNotFoundError"):
                    return {}
                raise

        return self._call("list", list_all)

    def download(self, commit: str, path: str, start: int, end: int) -> bytes:
        url = hf_hub_url(filename=path, revision=commit, **self._where)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}

        def fetch() -> bytes:
            reply = get_session().get(url, headers=self._headers() | headers, timeout=_TIMEOUT)
            hf_raise_for_status(reply)
            data = reply.content if reply.status_code == 206 else reply.content[start:end]
            if len(data) != end - start:
                raise ConnectionError(f"got {len(data):,} of {end - start:,} bytes")
            return data

        return self._call(f"read {path} in", fetch)

    def create(self, public: bool) -> None:
        self._ask("create", self._api.create_repo, private=not public, exist_ok=True)

    def require_write_access(self) -> None:
        """Fail unless the token may write. It asks how a file would be sent, and sends none."""
        self.upload([CommitOperationAdd("README.md", b"")])

    def require_valid_card(self, card: bytes) -> None:
        """Fail if the Hub would refuse a card, which the client checks only after the uploads."""

        def validate() -> list[Any]:
            reply = get_session().post(
                f"{self._api.endpoint}/api/validate-yaml",
                json={"content": card.decode(), "repoType": "dataset"},
                headers=self._headers(),
                timeout=_TIMEOUT,
            )
            if reply.status_code == 400:
                return list(reply.json().get("errors") or [{}])
            hf_raise_for_status(reply)
            return []

        if errors := self._call("push to", validate):
            reasons = "; ".join(str(error.get("message", "no reason given")) for error in errors)
            raise DatasetError(
                f"The Hub refuses the YAML of README.md ({reasons[:500]}), so nothing was pushed "
                f"to {self.address.url}. Mend the card, and push again."
            )

    def upload(self, additions: Sequence[CommitOperationAdd]) -> None:
        """Send large files' contents, which no reader sees until a commit names them."""
        branch = self.address.revision
        self._ask("push to", self._api.preupload_lfs_files, additions=additions, revision=branch)
        # The client would leave these out of the commit without a word, and has no public way
        # to ask.
        for addition in additions:
            if getattr(addition, "_should_ignore", False):
                raise DatasetError(
                    f"The .gitignore of {self.address.url} excludes {addition.path_in_repo}, "
                    "which the dataset needs. Remove that rule, and push again."
                )

    def commit(self, operations: Sequence[Operation], message: str, parent: str) -> str:
        """Make a commit and return its id. It is tried once, since a lost reply may hide one."""
        try:
            made = self._api.create_commit(
                operations=operations,
                commit_message=message,
                revision=self.address.revision,
                parent_commit=parent,
                **self._where,
            )
        except Exception as error:
            fault = HubFault(error)
            if not fault.is_the_hubs:
                raise
            refusal = self._explain("push to", fault)
            if fault.may_pass or fault.status in (409, 412):
                raise UnsettledCommitError(str(refusal), fault) from error
            raise refusal from error
        return str(made.oid)

    def refs(self) -> tuple[dict[str, str], dict[str, str]]:
        """The repo's branches and its tags, each with its commit."""
        refs = self._ask("list", self._api.list_repo_refs)
        branches = {ref.name: ref.target_commit for ref in refs.branches}
        return branches, {ref.name: ref.target_commit for ref in refs.tags}

    def commits(self, last: str) -> list[str]:
        """A commit and all those before it, the latest first."""
        found = self._ask("list", self._api.list_repo_commits, revision=last)
        return [commit.commit_id for commit in found]

    def create_tag(self, name: str, commit: str) -> None:
        # It may be there after an attempt whose reply was lost.
        self._ask("tag", self._api.create_tag, tag=name, revision=commit, exist_ok=True)

    def delete_tag(self, name: str) -> None:
        def delete() -> None:
            with suppress(RevisionNotFoundError):
                self._api.delete_tag(tag=name, **self._where)

        self._call("untag", delete)

    def squash(self) -> None:
        self._ask("squash", self._api.super_squash_history, branch=self.address.revision)

    def _headers(self) -> dict[str, str]:
        return build_hf_headers(token=self.token, library_name="cocoshard", library_version=VERSION)

    def _ask(self, action: str, method: Callable[..., T], **arguments: object) -> T:
        return self._call(action, partial(method, **self._where, **arguments))

    def _call(self, action: str, request: Callable[[], T], is_patient: bool = True) -> T:
        delays = list(RETRY_DELAYS)
        with explained(action, self.address.url):  # For a local file that is being uploaded.
            while True:
                try:
                    return request()
                except Exception as error:
                    fault = HubFault(error)
                    if not fault.is_the_hubs:
                        raise
                    if not (delays and fault.may_pass and (is_patient or fault.status)):
                        raise self._explain(action, fault) from error
                fault.wait(delays.pop(0))

    def _explain(self, action: str, fault: HubFault) -> StorageError:
        is_absent = fault.is_a("RepositoryNotFoundError") and action == "open"
        advice = fault.advice(has_token=bool(self.token or get_token()))
        if fault.is_a("RevisionNotFoundError") and action == "open":
            with suppress(StorageError):
                advice += f" Its tags: {listed(self.refs()[1], 50) or 'none'}."
        kind = MissingFileError if is_absent else StorageError
        return kind(f"Cannot {action} {self.address.url}: {advice}")


@contextmanager
def client_output(bars: bool, warnings: bool) -> Iterator[None]:
    """Hide the client's own progress bars and its notes on retries, unless they are wanted."""
    with ExitStack() as stack:
        if not bars and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        if not warnings:
            logger = logging.getLogger("huggingface_hub")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


class HubSnapshot(ReadOnly, Store):
    """A repo as a store, fixed at the commit that was its head when it was opened."""

    threads = 8

    def __init__(self, repo: Repo) -> None:
        self.repo, self.url = repo, repo.address.url
        try:
            self.head = repo.head()
        except StorageError as error:
            if not repo.address.is_guess:
                raise
            raise type(error)(
                f"The path {repo.address.repo_id} does not exist, so it was taken for a dataset "
                f"on the Hub. {error}"
            ) from error
        self._folders: dict[str, dict[str, Stat | None]] = {}

    def at(self, revision: str) -> "HubSnapshot":
        return HubSnapshot(Repo(HubAddress(self.repo.address.repo_id, revision), self.repo.token))

    def locate(self, path: str = "") -> str:
        pinned = HubAddress(self.repo.address.repo_id, self.head.commit)
        return f"{pinned.url}/{path}" if path else self.url

    def entries(self, folder: str) -> dict[str, Stat | None]:
        if folder not in self._folders:
            self._folders[folder] = self.repo.entries(self.head.commit, folder)
        return self._folders[folder]

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        for path, stat in self.entries(folder).items():
            if stat is not None:
                yield path, stat
            elif enter(path):
                yield from self.walk(path, enter)

    def stat(self, path: str) -> Stat | None:
        return self.entries(posixpath.dirname(path)).get(path)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        size = self._size(path)
        end = size if end is None else min(end, size)
        return self.repo.download(self.head.commit, path, start, end) if start < end else b""

    def open(self, path: str) -> IO[bytes]:
        return self.open_ranges(path, self._size(path), _READ_AHEAD)

    def _size(self, path: str) -> int:
        if (stat := self.stat(path)) is None:
            raise MissingFileError(
                f"Cannot read {self.locate(path)}: it does not exist. Push the dataset again."
            )
        return stat.size
