"""The errors that cocoshard raises on purpose."""

from cocoshard.base.urls import without_secrets


class CocoshardError(Exception):
    """Base of every error raised on purpose. Its message says what is wrong and what to do.

    Example:
        >>> try:
        ...     cocoshard.build("nowhere", "out")
        ... except cocoshard.CocoshardError as error:
        ...     print(error)
        The source nowhere does not exist. Check the path.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class UsageError(CocoshardError, ValueError):
    """An option has a value that cannot be right, whatever the data."""


class SourceError(CocoshardError):
    """The source cannot be read as it is."""


class NoRowsError(SourceError):
    """The source has no image that can be used."""


class NothingLeftError(SourceError):
    """The curation options leave a source no image, or no object."""


class SourceChangedError(SourceError):
    """A source file is not what it was when the work was planned."""

    @classmethod
    def about(cls, name: str) -> "SourceChangedError":
        return cls(
            f"{name} changed or vanished while it was being read. "
            "Run the command again once the source is at rest."
        )


class DatasetError(CocoshardError):
    """A dataset or a destination is not in a state that allows the command."""


class ConflictError(DatasetError):
    """Another writer committed first."""


class StorageError(CocoshardError):
    """A disk or a remote store refused an operation."""


class MissingFileError(StorageError):
    """The store works, but the file is not in it."""
