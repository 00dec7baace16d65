"""Classes of every kind that may cross a step, and a comparison that looks at each part's type."""

import dataclasses
import enum
from collections import deque
from datetime import datetime, time
from types import SimpleNamespace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec
import pydantic
from pydantic import BaseModel, Field

T = TypeVar("T")


class Size(enum.StrEnum):
    SMALL = "small"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    content: Any


@dataclasses.dataclass
class Derived:
    content: Any
    count: int = 0

    def __post_init__(self):
        self.count += 1
        self.wrapped = [self.content]


class Struct(msgspec.Struct):
    content: Any


class Awkward(BaseModel, extra="allow"):
    """Dumping and validating it again would change every field."""

    content: Any = Field(alias="from")
    cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)] = 0
    hidden: Any = Field(None, exclude=True)
    _note: Any = None

    def noting(self, note):
        self._note = note
        return self


class Base(BaseModel):
    pass


class Child(Base):
    content: Any


class Holder(BaseModel, strict=True):
    member: Base


class Page(BaseModel, Generic[T]):
    items: list[T]


class Root(pydantic.RootModel[Any]):
    pass


@pydantic.dataclasses.dataclass
class Validated:
    content: Any


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, set | frozenset):
        return len(a) == len(b) and all(any(same(x, y) for y in b) for x in a)
    if isinstance(a, dict):
        factories = (getattr(each, "default_factory", None) for each in (a, b))
        return len(set(factories)) == 1 and same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, BaseModel):
        return same(a.__getstate__(), b.__getstate__())
    if isinstance(a, Frozen | Struct):
        return same(a.content, b.content)
    if dataclasses.is_dataclass(a) or isinstance(a, SimpleNamespace):
        return same(vars(a), vars(b))
    if hasattr(a, "get_secret_value"):
        return same(a.get_secret_value(), b.get_secret_value())
    if isinstance(a, datetime | time) and a.utcoffset() != b.utcoffset():
        return False
    return repr(a) == repr(b)  # so NaN equals itself, and -0.0 is not 0.0


Children = Page[Child | None]  # so that pickle finds it
