"""Text that people write by hand: reading it from small files, and quoting it in messages."""

import codecs
import re

_URL = re.compile(r"://[^\s<>]+")
_CREDENTIALS = re.compile(
    r"(?<=^://)(?!git@)(?:[^/]*|[^/:@]*:(?!\d+/)[^@]*)(?=@)"  # a token may stand as the user's name, too
    r"|(?<=/t/)[\w-]{16,}"  # conda's form
    r"|(?<=\?)[^#'\"`]*=[^#'\"`]*"
)


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with a BOM, as PowerShell's `>` writes. Bytes that are neither become U+FFFD."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")


def without_credentials(text: str) -> str:
    """The text, with `***` for the user, password and query of each URL in it."""
    return _URL.sub(lambda url: _CREDENTIALS.sub("***", url[0]), text)
