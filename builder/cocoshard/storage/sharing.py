"""Storage options that survive `datasets`, which deep-copies whatever it is given."""

from typing import Any

from cocoshard.base.options import StorageOptions


class _SharedSession:
    """An `AioSession` cannot be copied, so every copy of this is the same one."""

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
    """Always a new dict, too: `datasets` adds a key to it that s3fs then refuses."""
    copy = dict(options or {})
    if copy.get("session") is not None and not isinstance(copy["session"], _SharedSession):
        copy["session"] = _SharedSession(copy["session"])
    return copy
