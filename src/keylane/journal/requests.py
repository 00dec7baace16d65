"""What a call asks for, and whether a stored step asked for the same."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from keylane.journal import exact
from keylane.journal.entries import Asked
from keylane.journal.objects import Refused
from keylane.journal.values import Packed, arguments_digest, decode, pack, request_digest

UNKNOWN_OWNER = "?"
UNNAMED_OWNER = "#"  # then the digest of its state


class Request:
    # Whose method it is, or what it has captured. Any of several names may have been stored.
    owners: tuple[str, ...] = ()
    defaults: tuple[str, ...] = ()
    # The name and the arguments under which 0.1.0 stored such a call, if it had others.
    former: Callable[[], tuple[str, bytes]] | None = None
    operation_id: str | None = None  # of a child, whose step chooses it
    _typed: Any = None

    def __init__(self, name: str, packed: Packed, plain: Any = None) -> None:
        self.name = name
        self.packed = packed
        if packed.tree is None:
            self.digest = arguments_digest(decode(packed.json) if plain is None else plain)
        else:
            self.digest = arguments_digest(exact.essence(packed.tree))
            self.defaults = exact.defaults_in(packed.tree)

    @classmethod
    def of(cls, name: str, arguments: dict[str, Any]) -> "Request":
        """Raises `StepFailed` if an argument cannot cross a step."""
        packed = pack(arguments, f"the arguments of {name}", stored=False)
        request = cls(name, packed, arguments)
        if packed.tree is not None:
            try:
                request._typed = packed.unpack()
            except Refused:  # a replay makes its arguments anew, so their classes need no name
                request._typed = deepcopy(arguments)
        return request

    def arguments(self) -> dict[str, Any]:
        """A copy."""
        typed = self._typed
        arguments: dict[str, Any] = decode(self.packed.json) if typed is None else deepcopy(typed)
        return arguments

    def is_named(self, name: str) -> bool:
        return name == self.name or bool(self.former and name == self.former()[0])

    def fits(self, asked: Asked) -> bool:
        """Whether that step had this tool and these arguments."""
        return self.is_named(asked.name) and asked.digest in self._digests(asked)

    def _digests(self, asked: Asked) -> Iterator[str | None]:
        yield self.digest
        if self.packed.tree is not None:
            yield request_digest(self.packed.json)  # as JSON, which is all that 0.1.0 kept
            if added := frozenset(self.defaults) - frozenset(asked.defaults):
                yield arguments_digest(exact.essence(self.packed.tree, added))
        if self.former:
            yield request_digest(self.former()[1])

    def repeats(self, asked: Asked) -> bool:
        """Whether it is certainly that call again."""
        if asked.owner == UNKNOWN_OWNER or asked.owner not in (self.owners or (None,)):
            return False
        return self.fits(asked)

    def has_other_owner(self, asked: Asked) -> bool:
        """Only names are compared: an object's state may change as it is used."""
        if not (owner_name(asked) and self.owners) or asked.owner in self.owners:
            return False
        return not self.owners[0].startswith((UNKNOWN_OWNER, UNNAMED_OWNER))


def owner_name(asked: Asked) -> str | None:
    """Of the object whose method was called, if it has one."""
    named = asked.owner and not asked.owner.startswith((UNKNOWN_OWNER, UNNAMED_OWNER))
    return asked.owner if named else None
