"""The package's exceptions."""


class Error(Exception):
    """The base of every error that this package raises."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong. Nothing was sent or written. The message starts with the argument's name."""

    @property
    def field(self) -> str:
        """The argument or field at fault."""
        return str(self).partition(": ")[0]


class UnsupportedError(Error, ValueError):
    """The request is well formed, but this backend or version cannot serve it."""


class UnavailableError(Error, RuntimeError):
    """A run-time library or device could not be found."""


class DeviceError(Error, RuntimeError):
    """A call into the vendor's runtime failed."""


class CollectiveError(Error, RuntimeError):
    """A collective did not complete: a peer failed, disagreed or never came."""


class StoreError(Error, RuntimeError):
    """The KV pool's store failed."""


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be reserved."""
