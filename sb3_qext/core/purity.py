"""Which code may be compiled. A compiled function runs its Python once, so all that the Python read stays frozen."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

# A module of these reads nothing but its own attributes, which ``compile.guard`` watches.
_LIBRARIES = ("torch", "stable_baselines3", "sb3_contrib", "sb3_qext", "builtins")
_MARK = "__sb3_qext_pure__"


def pure[CodeT](code: CodeT) -> CodeT:
    """
    Declare that a class or a function of yours may be compiled. Without this, it makes training run eagerly.

    You promise that it does nothing but compute with tensors, and that all else that it reads stays the same during
    training. Only the direct attributes of an ``nn.Module`` may change, which compiles again. Keep a number that
    changes often in a tensor, and write to that in place.

    :param code: The class, function or method. Use ``pure`` as its decorator.
    """
    setattr(code, _MARK, True)
    return code


def is_library_code(code: Any) -> bool:
    """Whether a class, a function or an object runs no code of the user's, apart from a constructor."""
    code = _definition(code)
    if not inspect.isclass(code):
        return _is_from_library(code)
    return all(_is_from_library(owner) or not _adds_behaviour(owner) for owner in code.__mro__)


def is_pure(code: Any) -> bool:
    """Whether a class, a function or an object may be compiled. A subclass needs its own declaration."""
    return _MARK in getattr(_definition(code), "__dict__", ()) or is_library_code(code)


def users_code(network: nn.Module) -> Iterator[Any]:
    """The classes and functions of the user's in a network. One of their classes answers for the modules inside it."""
    if not is_library_code(network):
        yield type(network)
    for value in vars(network).values():
        if callable(value) and not inspect.isclass(value) and not is_library_code(value):
            yield _definition(value)
    for child in network.children():
        yield from users_code(child) if is_library_code(child) else [type(child)]


def overrides(instance: object, base: type, method: str) -> bool:
    """Whether a subclass, or the instance itself, has replaced a method of ``base``."""
    return getattr(getattr(instance, method), "__func__", None) is not getattr(base, method)


def has_replaced_methods(instance: object) -> bool:
    """Whether any method of its class has been replaced on the instance itself."""
    cls = type(instance)
    return any(
        callable(value) and inspect.isroutine(getattr(cls, name, None)) for name, value in vars(instance).items()
    )


def _definition(code: Any) -> Any:
    """The function or the class behind a callable."""
    if isinstance(code, functools.partial):
        return _definition(code.func)
    if inspect.ismethod(code):  # a library's method, such as a Function's apply, runs the code of its owner
        code = code.__self__ if _is_from_library(code.__func__) else code.__func__
    return code if inspect.isclass(code) or inspect.isroutine(code) else type(code)


def _is_from_library(code: Any) -> bool:
    # functools.wraps copies __module__, but not the globals.
    module = getattr(code, "__module__", None) or ""
    written_in = code.__globals__.get("__name__", "") if inspect.isfunction(code) else module
    return all(name.partition(".")[0] in _LIBRARIES for name in (module, written_in))


def _adds_behaviour(cls: type) -> bool:
    bookkeeping = ("__init__", "__dict__", "__weakref__", "_abc_impl")
    return any(
        name not in bookkeeping and (callable(value) or not name.startswith("__")) for name, value in vars(cls).items()
    )
