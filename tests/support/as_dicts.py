"""The operations with their answers as dicts, for tests that read them as they read JSON."""

from datetime import datetime

import msgspec

from keylane.operations import audit, runs, sessions, waits


def as_dicts(operation):
    def call(*arguments, **options):
        return msgspec.to_builtins(operation(*arguments, **options), builtin_types=[datetime])

    return call


class _Module:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return as_dicts(getattr(self._module, name))


runs, sessions, waits = map(_Module, (runs, sessions, waits))
show_run = as_dicts(audit.show_run)
