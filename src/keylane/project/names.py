"""The names by which a project knows a function."""

import inspect
import sys

from keylane.project.sources import CODE_FOLDERS
from keylane.project.wrappers import Function


def own_name(function: Function) -> str:
    module = getattr(function, "__module__", None) or type(function).__module__
    return f"{module}.{getattr(function, '__qualname__', type(function).__qualname__)}"


def is_found(function: Function) -> bool:
    module, _, name = own_name(function).rpartition(".")
    return getattr(sys.modules.get(module), name, None) is function


def assigned_name(function: Function) -> str | None:
    """Functions from one factory or decorator share a name, but the ledger must tell them apart."""
    if is_found(function):
        return None
    modules = [each for each in list(sys.modules) if each.partition(".")[0] in CODE_FOLDERS]
    for module in sorted(modules, key=lambda each: (not each.startswith("tools."), each)):
        for name, value in list(vars(sys.modules[module]).items()):
            if value is function or (inspect.ismethod(value) and value == function):
                return f"{module}.{name}"
    return None
