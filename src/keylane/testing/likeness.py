"""What two uninterrupted runs have in common, so that times and random ids raise no alarm."""

from collections.abc import Iterator, Mapping, Set
from typing import Any


class _Varies:
    def __repr__(self) -> str:
        return "<varies>"


VARIES = _Varies()


class _Values(list[Any]):
    """The values of a mapping whose keys vary, as they do when they are operation ids."""


def common(first: Any, second: Any, *, ordered: bool) -> Any:
    if first == second:
        return first
    first, second = _parts(first), _parts(second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        if first.keys() == second.keys():
            return {key: common(first[key], second[key], ordered=ordered) for key in first}
        values = common([*first.values()], [*second.values()], ordered=False)
        return values if values is VARIES else _Values(values)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        if not ordered and fits(first, second, ordered=False):
            return first
        return [common(a, b, ordered=ordered) for a, b in zip(first, second, strict=True)]
    return VARIES


def fits(pattern: Any, value: Any, *, ordered: bool) -> bool:
    if pattern is VARIES or pattern == value:
        return True
    pattern, value = _parts(pattern), _parts(value)
    if isinstance(pattern, _Values) and isinstance(value, Mapping):
        value, ordered = [*value.values()], False
    if isinstance(pattern, Mapping) and isinstance(value, Mapping):
        return pattern.keys() == value.keys() and all(
            fits(pattern[key], value[key], ordered=ordered) for key in pattern
        )
    if not (isinstance(pattern, list) and isinstance(value, list) and len(pattern) == len(value)):
        return False
    if all(fits(a, b, ordered=ordered) for a, b in zip(pattern, value, strict=True)):
        return True
    return not ordered and _fit_in_any_order(pattern, value)


def _fit_in_any_order(patterns: list[Any], values: list[Any]) -> bool:
    left = list(values)
    for pattern in sorted(patterns, key=lambda each: len([*varying(each, "")])):
        place = next((i for i, each in enumerate(left) if fits(pattern, each, ordered=False)), None)
        if place is None:
            return False
        del left[place]
    return True


def varying(pattern: Any, path: str) -> Iterator[str]:
    if pattern is VARIES:
        yield path
    elif isinstance(pattern, Mapping | list):
        for key, each in pattern.items() if isinstance(pattern, Mapping) else enumerate(pattern):
            yield from varying(each, f"{path}[{key!r}]")


def _parts(value: Any) -> Any:
    if isinstance(value, str | bytes) and len(lines := value.splitlines(keepends=True)) > 1:
        return lines
    return list(value) if isinstance(value, tuple | Set) else value
