"""User errors. The CLI prints them as one line, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class XrayfuseError(Exception):
    """The message names the file or option at fault, and the cause."""


class InvalidValueError(XrayfuseError, ValueError):
    """A part's invalid option or input. torch and scikit-learn expect a ValueError."""


class NoLabelsError(XrayfuseError):
    """A source in which no image has a label."""


class UnreadableImageError(XrayfuseError):
    """A file that cannot be decoded as an image."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path = path
        self.cause = cause


class NotAnImageError(UnreadableImageError):
    """A valid DICOM file that is not a single image, such as a report. It is skipped."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> XrayfuseError:
    """Create the error for an unknown `name`, suggesting the closest of `known_names`."""
    names = sorted(known_names)
    if close_matches := get_close_matches(name, names, n=1):
        hint = f" Did you mean '{close_matches[0]}'?"
    else:
        hint = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 25 else ""
    return XrayfuseError(f"unknown {kind} '{name}'.{hint}")


@contextmanager
def prefix_errors(prefix: str, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise any of `error_types` as an `XrayfuseError` whose message starts with `prefix`."""
    try:
        yield
    except error_types as error:
        cause = error if isinstance(error, XrayfuseError) else format_one_line(error)
        raise XrayfuseError(f"{prefix}: {cause}") from error


def format_one_line(error: object) -> str:
    return " ".join(str(error).replace("Parser key", "option").split())


def format_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
