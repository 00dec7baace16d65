"""Records through a format's reader and writer, as Python values."""

import json

import pytest

from keylane.formats.choice import reader_for, writer_for
from keylane.formats.codec import BadRecord
from keylane.journal.value_types import types_of, unpacked
from keylane.journal.values import encode


class Trips:
    def __init__(self, registry, format, subject="t-value", is_key=False):
        self.reader = reader_for(registry.settings(), format, is_key)
        self.writer = writer_for(registry.settings(), format, subject, is_key)

    def read(self, data, headers=()):
        return json.loads(self.reader.read(data, list(headers)))

    def write(self, value):
        """As if a run had returned it."""
        text = encode(value, "the output")
        return self.writer.write(text, unpacked(types_of(value, text)))

    def again(self, data):
        return self.writer.write(self.reader.read(data, []))

    def unreadable(self, data, headers=()):
        with pytest.raises(BadRecord) as refusal:
            self.read(data, headers)
        return str(refusal.value)

    def unfit(self, value):
        with pytest.raises(BadRecord) as refusal:
            self.write(value)
        assert "private" not in str(refusal.value)
        return str(refusal.value)
