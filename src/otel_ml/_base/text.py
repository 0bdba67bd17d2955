"""Users' text, as people read it."""

import math
import re

_DIGITS = re.compile(r"[0-9]+")

_HEAD_BYTES = 1024
_WITH_MARK = ["utf_8", "utf_16", "utf_32"]
_WITHOUT_MARK = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_WIDE_CHARACTERS = re.compile(rb"(?:[^\0]\0{1,3}){3}")
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"x" * 8)


def encoding_of(data: bytes) -> str:
    """The Unicode encoding of a file that begins with `data`. It may be cut or damaged anywhere."""
    import charset_normalizer

    # The library rules an encoding out for one incomplete character, so it must see none.
    head = data[: min(_HEAD_BYTES, len(data) // 4 * 4)].translate(_NO_SURROGATES)
    # Any bytes pass for Chinese in UTF-16, which it prefers to a log full of colour codes.
    candidates = _WITH_MARK + _WITHOUT_MARK if _WIDE_CHARACTERS.search(head) else _WITH_MARK
    best = charset_normalizer.from_bytes(head, cp_isolation=candidates, threshold=math.inf).best()
    return best.encoding if best else "utf_8"


def decode(data: bytes, errors: str = "strict") -> str:
    """A whole file as text, without its byte-order mark. `errors` is as for `bytes.decode`."""
    return data.decode(encoding_of(data), errors).removeprefix("\ufeff")


def natural(name: str) -> str:
    """A sort key that puts `fold-2` before `fold-10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def printable(text: str) -> str:
    """With line breaks and terminal controls as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
