"""The settings in a config object of any library, read one by one."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

_CONFIG_CLASS = re.compile(r"(?i)(conf(ig(uration)?)?|cfg|args|arguments|settings|params|options)$")
# Methods that give a whole config, for classes that keep theirs in private attributes.
_EXPORTS = ("flag_values_dict", "as_dict", "to_dict")


class UnreadableSetting(NamedTuple):
    """In place of a setting that raised when it was read."""

    error: Exception


Entries = Iterator[tuple[Any, Any]]


def entries(source: Any) -> Entries | None:
    """Of a mapping, or of a class that declares its fields. None for anything else."""
    if isinstance(source, Mapping):
        return _read(list(source.keys()), lambda key: _item(source, key))
    if isinstance(source, argparse.Namespace | types.SimpleNamespace):
        return iter(list(vars(source).items()))
    if isinstance(source, type) or (fields := _declared_fields(source)) is None:
        return None
    return _read(fields, lambda name: getattr(source, name))


def is_config(source: Any) -> bool:
    """Whether an object inside a config is one itself, rather than a model or a dataset."""
    kind = source if isinstance(source, type) else type(source)
    names = (base.__name__.removesuffix("Dict") for base in kind.__mro__)
    return any(map(_CONFIG_CLASS.search, names)) or _only_holds_data(kind)


def _only_holds_data(kind: type) -> bool:
    """As a section of a config does. Its text would be no more than its class's name."""
    own = [base for base in kind.__mro__ if base is not object]
    methods = {name for base in own for name, value in vars(base).items() if callable(value)}
    sections = {name for name in methods if isinstance(getattr(kind, name, None), type)}
    return methods - sections <= {"__init__"}


def entries_of_config(source: Any) -> Entries | None:
    """Of any object that is known to be meant as a config. None if it has no settings."""
    if (found := entries(source)) is not None:
        return found
    if isinstance(source, str | bytes | Sequence | Set) or getattr(
        type(source), "__fspath__", None
    ):
        return None
    if not isinstance(source, type | types.ModuleType):
        kind = type(source)
        if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
            return _read(list(source.keys()), source.__getitem__)
        # `hasattr` on the class would miss the methods of a proxy.
        for name in _EXPORTS:
            with contextlib.suppress(Exception):  # Then its attributes may still be read.
                if (found := entries(getattr(source, name)())) is not None:
                    return found
        if isinstance(arguments := getattr(source, "__arguments__", None), Mapping):  # Fiddle's.
            return entries(arguments)
    if isinstance(source, argparse.ArgumentParser):  # In place of what it has parsed.
        return None
    if isinstance(source, type) and (declared := _declared_defaults(source)) is not None:
        return iter(declared.items())
    names = _attribute_names(source)
    return _read(names, lambda name: getattr(source, name)) if names else None


def elements(source: Iterable[Any]) -> Iterable[Any]:
    if _is_omegaconf(source) and isinstance(source, Sequence):
        return (value for _, value in _read(range(len(source)), lambda at: _item(source, at)))
    return source


def _read(keys: Iterable[Any], get: Callable[[Any], Any]) -> Entries:
    for key in keys:
        try:
            value = get(key)
        except Exception as error:
            value = UnreadableSetting(error)
        yield key, value


def _item(source: Any, key: Any) -> Any:
    try:
        return source[key]
    except Exception:
        if not _is_omegaconf(source):
            raise
    omegaconf = sys.modules["omegaconf"].OmegaConf
    # As it is written: `???`, or a `${...}` that leads nowhere.
    return "???" if omegaconf.is_missing(source, key) else omegaconf.to_container(source)[key]


def _is_omegaconf(source: Any) -> bool:
    return "omegaconf" in sys.modules and bool(sys.modules["omegaconf"].OmegaConf.is_config(source))


def _declared_fields(source: Any) -> list[str] | None:
    kind = type(source)
    if dataclasses.is_dataclass(source):
        # With what `__post_init__` has added, and defaults that lack an annotation.
        declared = kind.__dataclass_fields__  # Class variables are among these.
        others = [name for name in _attribute_names(source) if name not in declared]
        return [field.name for field in dataclasses.fields(source)] + others
    if isinstance(source, tuple) and hasattr(kind, "_fields"):
        return list(kind._fields)
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "__struct_fields__"):  # msgspec's.
        return list(kind.__struct_fields__)
    if hasattr(kind, "__pydantic_fields_set__") or hasattr(kind, "__fields_set__"):
        return [name for name, _ in source]
    return None


def _declared_defaults(kind: type) -> dict[str, Any] | None:
    """Of a class given in place of an instance, where the library has taken its defaults away."""
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: field.default for field in kind.__attrs_attrs__}
    if hasattr(kind, "__pydantic_fields__"):
        return {name: field.default for name, field in kind.__pydantic_fields__.items()}
    return None


def _attribute_names(source: Any) -> list[str]:
    """Public data on it or its classes. Properties are left out, since they run the user's code."""
    classes = (source if isinstance(source, type) else type(source)).__mro__
    found: dict[str, Any] = {}
    for holder in (*(kind for kind in reversed(classes) if kind.__module__ != "builtins"), source):
        found.update(getattr(holder, "__dict__", {}))
    is_module = isinstance(source, types.ModuleType)
    return [
        name
        for name, value in found.items()
        if not name.startswith("_") and _is_setting(value, is_module=is_module)
    ]


def _is_setting(value: Any, *, is_module: bool) -> bool:
    if inspect.ismemberdescriptor(value):  # A slot.
        return True
    if is_module and (isinstance(value, types.ModuleType) or callable(value)):
        return False
    return not hasattr(type(value), "__get__")
