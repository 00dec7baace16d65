"""A strategy for values of the standard library's and pydantic's types, nested."""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import timedelta, timezone
from ipaddress import ip_interface, ip_network
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pydantic
from hypothesis import strategies as st

from support import value_types as t

TEXT = st.text(max_size=8) | st.sampled_from(["$", "$artifact", "class"])
OFFSETS = st.timedeltas(timedelta(hours=-23), timedelta(hours=23)).map(timezone)
ZONES = st.none() | OFFSETS | st.timezones()
KEYS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(min_value=2**64),
    st.floats(allow_nan=False),
    TEXT,
    st.binary(max_size=8),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.dates(),
    st.uuids(),
    st.sampled_from([*t.Size, t.Access.READ | t.Access.WRITE]),
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.decimals(),
    st.complex_numbers(),
    st.binary(max_size=8).map(bytearray),
    st.datetimes(timezones=ZONES),
    st.times(timezones=ZONES),
    st.timedeltas(),
    st.ip_addresses(),
    st.ip_addresses().map(ip_network),
    st.ip_addresses().map(ip_interface),
    st.builds(range, st.integers(), st.integers()),
    st.builds(
        lambda kind, text: [kind(text)],
        st.sampled_from([Path, PurePosixPath, PureWindowsPath]),
        TEXT,
    ),
    st.sampled_from([re.compile("a+", re.IGNORECASE), re.compile(b"a")]),
    st.lists(TEXT, max_size=3).map(Counter),
    TEXT.map(pydantic.SecretStr),
    st.binary(max_size=8).map(pydantic.SecretBytes),
    st.dates().map(pydantic.Secret),
    st.integers(0).map(pydantic.ByteSize),
    st.sampled_from(
        [
            pydantic.HttpUrl("https://example.org/a?b=é"),
            pydantic.AnyUrl("s3://bucket"),
            pydantic.PostgresDsn("postgresql://one,two/db"),
        ]
    ),
)


def _around(inner):
    lists, keys = st.lists(inner, max_size=3), KEYS | st.tuples(KEYS, KEYS)
    mappings = st.dictionaries(keys, inner, max_size=3)
    named = st.dictionaries(TEXT, inner, max_size=3)
    wrappers = st.sampled_from([t.Point, t.Frozen, t.Derived, t.Struct, t.Root, t.Validated])
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(deque),
        st.sets(keys, max_size=3),
        st.frozensets(keys, max_size=3),
        named,
        named.map(lambda fields: SimpleNamespace(**fields)),
        mappings,
        mappings.map(OrderedDict),
        mappings.map(lambda items: defaultdict(list, items)),
        st.builds(lambda wrap, content: wrap(content), wrappers, inner),
        st.builds(
            lambda a, b, c, more: t.Awkward(**{"from": a}, cents=3, hidden=b, **more).noting(c),
            *(inner, inner, inner, named),
        ),
        inner.map(lambda content: t.Holder(member=t.Child(content=content))),
        inner.map(lambda content: t.Children(items=[t.Child(content=content), None])),
    )


VALUES = st.recursive(LEAVES, _around, max_leaves=8)
