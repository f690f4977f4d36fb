"""The names that users give to groups, maps and what they save."""

_LONGEST = 200


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A name is text, not {name!r}.")
    if not name.strip() or len(name) > _LONGEST or not name.isprintable():
        raise ValueError(f"A name has 1 to {_LONGEST} printable characters, unlike {name[: _LONGEST + 1]!r}.")
    return str.__str__(name)
