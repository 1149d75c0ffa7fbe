"""From the bytes of a file, however an editor saved them, to text with plain newlines."""

from __future__ import annotations

import codecs

from tilec.errors import CompileError, Place
from tilec.frontend import limits

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_source(file: str, wanted_at: Place | None = None) -> str:
    try:
        with open(file, "rb") as stream:
            data = stream.read(limits.SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"cannot read {file}: {reason}", wanted_at) from None
    check_length(len(data), file)
    return normalize(_decode(data, file))


def checked_text(source: str, file: str) -> str:
    """What `read_source` would make of a file that held this."""
    check_length(len(source.encode(errors="replace")), file)
    return normalize(source)


def check_length(length: int, file: str) -> None:
    if length > limits.SOURCE_BYTES:
        message = "the source is longer than 1 MiB, which is the limit"
        raise CompileError(message, Place(file, 1), "split it into files, and use `from other import name`")


def normalize(text: str) -> str:
    """Drops the byte order mark and DOS's end-of-file mark, and makes every line end in `\\n`."""
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, file: str) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and len(data) > 1 and data[:2].count(0) == 1:  # UTF-16 without its mark
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding is None:  # an 8-bit code page: the guess can only garble comments, strings and names
            return data.decode("cp1252", errors="replace")
        raise CompileError(f"the file is not valid {encoding}", Place(file, 1), "save it as UTF-8") from None
