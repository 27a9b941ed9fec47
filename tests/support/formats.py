"""The files in tests/formats: one of each stored format and version. None is ever regenerated."""

from pathlib import Path

FORMATS = Path(__file__).parents[1] / "formats"


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value
