"""The text of the small files that people write by hand."""

import codecs


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with a BOM, as PowerShell's `>` writes. Bytes that are neither become U+FFFD."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
