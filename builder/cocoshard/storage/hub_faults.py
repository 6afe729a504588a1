"""Which of the Hub's faults pass, how long to wait for them, and what to say of the rest.

`huggingface_hub` has used three HTTP libraries, and wraps their errors in its own and in plain
`RuntimeError`s. So a fault is known by the reply or the library found among its causes.
"""

import json
import re
import time
from collections.abc import Iterator
from typing import Any

from cocoshard.base.errors import CocoshardError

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
    def __init__(self, error: Exception) -> None:
        self._causes = list(_causes(error))
        replies = (getattr(cause, "response", None) for cause in self._causes)
        self._reply: Any = next((reply for reply in replies if reply is not None), None)
        self.status: int | None = getattr(self._reply, "status_code", None)
        self._headers = getattr(self._reply, "headers", {})
        if self.status is None and (said := _XET_STATUS.search(str(self._causes[-1]))):
            self.status = int(said[1])

    def is_a(self, name: str) -> bool:
        return any(kind.__name__ == name for cause in self._causes for kind in type(cause).__mro__)

    @property
    def is_the_hubs(self) -> bool:
        """Anything else is a local fault or a bug, and must not be reported as the network's."""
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
            hidden = "it does not exist, or " * self.is_a("RepositoryNotFoundError")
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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
