"""Messages arrive whole and in order, however their bytes are cut."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.processes.channel import Channel


@given(st.lists(st.tuples(st.text(), st.binary())), st.integers(1, 50))
def test_messages_survive_any_cutting_and_half_of_one_holds_nobody_up(messages, size):
    (sending, tap), (feed, receiving) = socket.socketpair(), socket.socketpair()
    sender, receiver, heard = Channel(sending), Channel(receiving), []
    for message in messages:
        sender.send(*message)
    sender.flush(30)
    sender.close()
    with tap, feed:
        while piece := tap.recv(size):
            feed.sendall(piece)
            heard += receiver.receive(30)
        assert receiver.receive(0) is None
    assert heard == messages
    with pytest.raises(EOFError):
        receiver.receive(30)
    receiver.close()
