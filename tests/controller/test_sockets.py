"""The connection of `spawn`, with both of its ends in this process."""

import os
import socket

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paradev
from paradev.controller import sockets
from paradev.native import _native
from paradev.process import syscalls

LARGE = sockets._BUFFER_BYTES // 8


class End(sockets.SocketConnection):
    def __init__(self, sock):
        super().__init__({0: sock})
        self.received = []
        self.receiver = lambda member, message, arrays: self.received.append((message, arrays))


@pytest.fixture
def ends():
    pair = [End(sock) for sock in socket.socketpair()]
    yield pair
    for end in pair:
        end.close()


def settle(ends):
    while sum(end.poll() or end.is_busy for end in ends):
        pass


@pytest.mark.parametrize("refusals", [0, 0.2, 1])
def test_messages_keep_their_order_whichever_reads_are_refused(ends, monkeypatch, refusals):
    rng, read, reads = np.random.default_rng(1), syscalls.read_memory, []

    def read_or_refuse(*arguments):
        reads.append(arguments)
        if rng.random() < refusals:
            raise PermissionError
        read(*arguments)

    monkeypatch.setattr(syscalls, "read_memory", read_or_refuse)
    monkeypatch.setattr(syscalls, "_MOST_READ_BYTES", 1_000_003)
    sent = [], []
    for number in range(24):
        side, lengths = rng.integers(2), rng.choice([0, 5, LARGE], rng.integers(3))
        sent[side].append((b"%d" % number, [np.arange(n) + number for n in lengths]))
        ends[side].send(0, *sent[side][-1])
        ends[rng.integers(2)].poll()
    settle(ends)
    assert reads
    for end, wanted in zip(ends, reversed(sent), strict=True):
        assert [message for message, _ in end.received] == [message for message, _ in wanted]
        for (_, found), (_, given) in zip(end.received, wanted, strict=True):
            for pair in zip(found, given, strict=True):
                assert_array_equal(*pair, strict=True)


def test_the_sender_is_busy_until_its_array_has_been_read(ends):
    sender, receiver = ends
    sender.send(0, b"", [np.arange(LARGE)])
    sender.poll()
    assert sender.is_busy
    receiver.poll()
    sender.poll()
    assert not sender.is_busy
    assert_array_equal(receiver.received[0][1][0], np.arange(LARGE))


def test_an_array_is_not_taken_from_a_sender_that_has_closed(ends):
    sender, receiver = ends
    sender.send(0, b"", [array := np.arange(LARGE)])
    sender.close()
    array[:] = 0
    settle([receiver])
    assert receiver.received == [(None, [])]


def test_an_array_without_room_fails_only_its_own_message(ends, monkeypatch):
    def refuse(shape, dtype):
        raise MemoryError

    monkeypatch.setattr(_native, "empty", refuse)
    ends[0].send(0, b"large", [np.arange(LARGE)])
    ends[0].send(0, b"small")
    settle(ends)
    (_, lost), after = ends[1].received
    with pytest.raises(paradev.ResourceExhaustedError, match="could not be received"):
        list(lost)
    assert after == (b"small", [])


def test_memory_that_is_not_there_cannot_be_read():
    with pytest.raises(OSError, match="Bad address"):
        syscalls.read_memory(os.getpid(), 8, (target := np.empty(8)).ctypes.data, target.nbytes)


def test_a_message_that_cannot_be_handled_ends_the_connection_on_both_sides(ends, caplog):
    sender, receiver = ends
    heard = []

    def refuse(member, message, arrays):
        heard.append(message)
        if message is not None:
            raise MemoryError("no room")

    receiver.receiver = refuse
    sender.send(0, b"hello", [])
    settle(ends)
    assert (heard, sender.received) == ([b"hello", None], [(None, [])])
    assert "no room" in caplog.text
