"""Which repo a user means, and with which token."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from cocoshard.base.errors import UsageError
from cocoshard.base.options import PathLike, StorageOptions
from cocoshard.base.text import flag, shown

_PREFIX = "hf://datasets/"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?/?", re.ASCII
)
_FILE_ENDINGS = (".json", ".zip", ".tar", ".gz", ".tgz", ".parquet", ".arrow")


@dataclass(frozen=True)
class HubAddress:
    repo_id: str
    revision: str | None = None
    # Written as ORG/NAME, and so perhaps a mistyped path.
    is_guess: bool = False

    @property
    def url(self) -> str:
        at = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{_PREFIX}{self.repo_id}{at}"


def find_address(location: PathLike) -> HubAddress | None:
    """The repo to read, or None for any other place, a file or folder inside a repo included."""
    if not isinstance(location, str):
        return None
    if location.startswith(_PREFIX):
        return _parse(location.removeprefix(_PREFIX))
    is_local = os.path.lexists(location.partition("/")[0]) or location.endswith(_FILE_ENDINGS)
    return None if is_local else _parse(location, is_guess=True)


def destination(location: PathLike) -> HubAddress:
    """The repo to write."""
    text = os.fspath(location)
    if address := _parse(text.removeprefix(_PREFIX)):
        return address
    if re.match(r"(?!hf:|https?:)\w+://", text):
        raise UsageError(
            f"{text} is not a repo on the Hub, such as ORG/NAME. To copy a dataset there, run: "
            f"{flag('cocoshard build DATASET', text)}"
        )
    raise UsageError(
        f"{shown(text)} does not name a dataset repo. Write it as {_PREFIX}ORG/NAME, with "
        "letters, digits and single '-', '_' or '.' in each name, and no folder after it."
    )


def _parse(text: str, is_guess: bool = False) -> HubAddress | None:
    match = _REPO.fullmatch(text)
    if not match or re.search(r"--|\.\.|\.git$", match["repo"]):
        return None
    return HubAddress(match["repo"], match["revision"] and unquote(match["revision"]), is_guess)


def token_in(storage_options: StorageOptions) -> str | None:
    """None leaves the choice to `huggingface_hub`: HF_TOKEN, or the saved login."""
    options = storage_options or {}
    # S3 and Google Cloud have a `token` too, which must not be sent to the Hub.
    own = options.get("hf") or (options if str(options.get("token")).startswith("hf_") else {})
    if not isinstance(own, Mapping) or "endpoint" in own:
        raise UsageError(
            "The Hub's only storage option is hf.token. Set HF_ENDPOINT to use another server."
        )
    return own.get("token")
