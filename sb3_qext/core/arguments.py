"""Checks on what users pass. Every message names the argument, the value given and what is allowed."""

import difflib
import functools
import inspect
import math
import numbers
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

#: The most numbers that one intermediate tensor of an update may hold: 1 GiB of float32
MAX_ELEMENTS = 2**28


class Range(NamedTuple):
    """An interval of allowed values."""

    low: float
    high: float = math.inf
    whole: bool = False
    open_low: bool = False
    open_high: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Return ``value`` as a Python number, so ``1e5`` becomes an int where one is needed."""
        if (
            isinstance(value, numbers.Real)
            and not isinstance(value, bool)
            and (self.low < float(value) if self.open_low else self.low <= float(value))
            and (float(value) < self.high if self.open_high else float(value) <= self.high)
            and (not self.whole or float(value).is_integer())
        ):
            return int(value) if self.whole else float(value)  # type: ignore[call-overload]
        left = "(" if self.open_low else "["
        right = ")" if self.open_high or self.high == math.inf else "]"
        kind = "a whole number" if self.whole else "a number"
        raise ValueError(f"{name} must be {kind} in {left}{self.low:,}, {self.high:,}{right}, but got {value!r}.")


class Steps(NamedTuple):
    """A number of steps that SB3 only compares with a count, so that a fraction, as in ``1000 / 3``, is fine."""

    low: int

    def check(self, name: str, value: Any) -> float:
        """Return ``value`` rounded up, unless it is infinite."""
        steps = Range(self.low).check(name, value)
        return steps if math.isinf(steps) else math.ceil(steps)


class Choice(NamedTuple):
    """A set of allowed values."""

    options: tuple[Any, ...]

    def check(self, name: str, value: Any) -> Any:
        """Return the option that equals ``value``."""
        if (value is None or isinstance(value, str | int | np.bool_)) and value in self.options:
            return self.options[self.options.index(value)]
        raise ValueError(f"{name} must be one of {', '.join(map(repr, self.options))}, but got {value!r}.")


class OrNone(NamedTuple):
    """A rule that also allows ``None``."""

    rule: Range

    def check(self, name: str, value: Any) -> Any:
        """As the rule does."""
        return None if value is None else self.rule.check(name, value)


Rules = dict[str, Range | Steps | Choice | OrNone]

COUNT = Range(1, whole=True)
COUNT_OR_ZERO = Range(0, whole=True)
FRACTION = Range(0, 1)
FINITE = Range(-math.inf, open_low=True, open_high=True)
POSITIVE = Range(0, open_low=True, open_high=True)
NON_NEGATIVE = Range(0, open_high=True)
FLAG = Choice((True, False))


def check_names(given: Iterable[str], known: Collection[str], owner: str) -> None:
    """Refuse a name that ``owner`` does not take, and suggest the nearest one that it does."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), list(known), n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes: {', '.join(sorted(known))}."
            raise ValueError(f"{owner} has no option {name!r}. {advice}")


def check_size(n_elements: int, product: str) -> None:
    """Refuse an update whose intermediate tensor, of size ``product``, would exhaust memory."""
    if n_elements > MAX_ELEMENTS:
        raise ValueError(f"{product} is {n_elements:,}, above the limit of {MAX_ELEMENTS:,}. Lower one of them.")


def check_layers(name: str, sizes: Any) -> list[int]:
    """Return a list of layer widths."""
    if not isinstance(sizes, list | tuple):
        raise ValueError(f"{name} must be a list of layer widths, such as [64, 64], but got {sizes!r}.")
    return [COUNT.check(f"Each width in {name}", size) for size in sizes]


def resolve(name: str, value: Any) -> Any:
    """Return the callable or class that ``value`` is, or names by its dotted path. ``None`` passes."""
    try:
        found = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name}={value!r} is not the dotted path of anything importable: {error}") from error
    if found is not None and not callable(found):
        raise ValueError(f"{name} must be a callable, a class or the dotted path of one, but got {value!r}.")
    return found


def choose(name: str, value: Any, built_in: Mapping[str, Any]) -> Any:
    """Return what ``built_in`` has under this name, or else the user's own, as :func:`resolve` finds it."""
    if isinstance(value, str) and value in built_in:
        return built_in[value]
    if callable(value) or (isinstance(value, str) and "." in value):
        return resolve(name, value)
    raise ValueError(
        f"{name} must be one of {', '.join(map(repr, built_in))}, or a callable of your own or its dotted path, "
        f"but got {value!r}."
    )


def make(name: str, given: Any, kind: type, *arguments: Any) -> Any:
    """An instance of ``kind``, from the user's class or function, its dotted path, or ``None`` for ``kind`` itself."""
    if isinstance(given, kind):
        raise ValueError(f"{name} takes a class, not an instance. Give it arguments with functools.partial.")
    made = (resolve(name, given) or kind)(*arguments)
    if not isinstance(made, kind):
        raise ValueError(f"{name} must make a {kind.__name__}, but got {given!r}.")
    return made


def option_names(cls: type) -> list[str]:
    """The keyword arguments of a class, including those that its ``**kwargs`` hand to its parents."""
    names: list[str] = []
    for owner in cls.__mro__[:-1]:
        if "__init__" in vars(owner):
            parameters = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            if not any(p.kind == p.VAR_KEYWORD for p in parameters):
                break
    return list(dict.fromkeys(names))


def own_arguments(local_variables: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a constructor, from its ``locals()``."""
    return {name: value for name, value in local_variables.items() if name not in ("self", "__class__")}


def preset[ClassT: type](**defaults: Any) -> Callable[[ClassT], ClassT]:
    """Give a class its parent's constructor with other defaults, so that ``help()`` shows every argument."""

    def decorate(cls: ClassT) -> ClassT:
        parent = cls.__init__  # type: ignore[misc]
        parameters = inspect.signature(parent).parameters
        check_names(defaults, parameters, cls.__name__)
        changed = [each.replace(default=defaults.get(name, each.default)) for name, each in parameters.items()]
        signature = inspect.signature(parent).replace(parameters=changed)

        @functools.wraps(parent)
        def init(*args: Any, **kwargs: Any) -> None:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            parent(*call.args, **call.kwargs)

        init.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = init  # type: ignore[misc]
        return cls

    return decorate
