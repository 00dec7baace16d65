"""The type of `run.call`, for type checkers alone.

Keylane fills in `context`, and Python's types cannot leave one parameter out of a signature. So
there is a case for each place that it may have. These check the arguments that come before it.
"""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
R_co = TypeVar("R_co", covariant=True)
A_ = TypeVar("A_", contravariant=True)
B_ = TypeVar("B_", contravariant=True)
C_ = TypeVar("C_", contravariant=True)
D_ = TypeVar("D_", contravariant=True)
E_ = TypeVar("E_", contravariant=True)
F_ = TypeVar("F_", contravariant=True)


class Step(Coroutine[Any, Any, Any], Generic[R_co]):
    """Overloads for async functions would give Any for each that has Any in its signature."""

    @overload
    def __await__(self: "Step[Awaitable[R]]") -> Generator[Any, None, R]: ...
    @overload
    def __await__(self: "Step[R]") -> Generator[Any, None, R]: ...
    def __await__(self) -> Generator[Any, None, Any]:
        raise NotImplementedError


class _First(Protocol[R_co]):
    def __call__(self, context: Any, *args: Any, **kwargs: Any) -> R_co: ...


class _After0(Protocol[R_co]):
    def __call__(self, /, *, context: Any) -> R_co: ...


class _After1(Protocol[A_, R_co]):
    def __call__(self, a: A_, /, *, context: Any) -> R_co: ...


class _After2(Protocol[A_, B_, R_co]):
    def __call__(self, a: A_, b: B_, /, *, context: Any) -> R_co: ...


class _After3(Protocol[A_, B_, C_, R_co]):
    def __call__(self, a: A_, b: B_, c: C_, /, *, context: Any) -> R_co: ...


class _After4(Protocol[A_, B_, C_, D_, R_co]):
    def __call__(self, a: A_, b: B_, c: C_, d: D_, /, *, context: Any) -> R_co: ...


class _After5(Protocol[A_, B_, C_, D_, E_, R_co]):
    def __call__(self, a: A_, b: B_, c: C_, d: D_, e: E_, /, *, context: Any) -> R_co: ...


class _After6(Protocol[A_, B_, C_, D_, E_, F_, R_co]):
    def __call__(self, a: A_, b: B_, c: C_, d: D_, e: E_, f: F_, /, *, context: Any) -> R_co: ...


class Call(Protocol):
    @overload
    def __call__(self, tool: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Step[R]: ...
    @overload
    def __call__(
        self, tool: _After1[A, R], a: A = ..., /, *args: Any, **kwargs: Any
    ) -> Step[R]: ...
    @overload
    def __call__(
        self, tool: _After2[A, B, R], a: A = ..., b: B = ..., /, *args: Any, **kwargs: Any
    ) -> Step[R]: ...
    @overload
    def __call__(
        self, tool: _After3[A, B, C, R],
        a: A = ..., b: B = ..., c: C = ..., /,
        *args: Any, **kwargs: Any,
    ) -> Step[R]: ...  # fmt: skip
    @overload
    def __call__(
        self, tool: _After4[A, B, C, D, R],
        a: A = ..., b: B = ..., c: C = ..., d: D = ..., /,
        *args: Any, **kwargs: Any,
    ) -> Step[R]: ...  # fmt: skip
    @overload
    def __call__(
        self, tool: _After5[A, B, C, D, E, R],
        a: A = ..., b: B = ..., c: C = ..., d: D = ..., e: E = ..., /,
        *args: Any, **kwargs: Any,
    ) -> Step[R]: ...  # fmt: skip
    @overload
    def __call__(
        self, tool: _After6[A, B, C, D, E, F, R],
        a: A = ..., b: B = ..., c: C = ..., d: D = ..., e: E = ..., f: F = ..., /,
        *args: Any, **kwargs: Any,
    ) -> Step[R]: ...  # fmt: skip
    @overload
    def __call__(self, tool: _First[R], /, *args: Any, **kwargs: Any) -> Step[R]: ...
    @overload
    def __call__(self, tool: _After0[R], /, *args: Any, **kwargs: Any) -> Step[R]: ...
