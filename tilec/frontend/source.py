"""From the bytes of a file, however an editor saved them, to text with plain newlines."""

from __future__ import annotations

from tilec.errors import CompileError, Place
from tilec.frontend import limits
from tilec.system.files import plain_lines, text_of


def read_source(file: str, wanted_at: Place | None = None) -> str:
    try:
        with open(file, "rb") as stream:
            data = stream.read(limits.SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"cannot read {file}: {reason}", wanted_at) from None
    check_length(len(data), file)
    return text_of(data, errors="replace")  # a stray byte does no harm in a comment, and is an error in code


def checked_text(source: str, file: str) -> str:
    """What `read_source` would make of a file that held this."""
    check_length(len(source.encode(errors="replace")), file)
    return plain_lines(source)


def check_length(length: int, file: str) -> None:
    if length > limits.SOURCE_BYTES:
        message = "the source is longer than 1 MiB, which is the limit"
        raise CompileError(message, Place(file, 1), "split it into files, and use `from other import name`")
