"""Every error derives from `Error` and from the built-in that a caller would catch."""


class Error(Exception):
    """Base of all convolt errors."""


class ArgumentError(Error, ValueError):
    """An argument has a wrong value or shape."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or an array's elements, have a wrong type."""


class DeviceError(Error, RuntimeError):
    """A device is missing, is not served, or reported a failure."""


class UncheckedError(DeviceError):
    """No kernel for a call has passed the check before first use."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(purpose, extra)
        self.msg = f'{purpose} needs the {extra!r} extra; in convolt\'s folder run: pip install ".[{extra}]"'


def in_a_line(error: BaseException) -> str:
    """The last line of a compiler's message, or the first of any other: where each names the cause."""
    while error.__cause__ is not None and not isinstance(error, Error):
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if 'Compil' in type(error).__name__ else 0].strip()}"[:400]
