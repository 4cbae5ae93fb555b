"""The channel that needs only MPI.

MPI moves the bytes and our kernels do the arithmetic, since MPI's own collectives cannot be
abandoned and choose their order of addition by length.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from paradev.transport import _native
from paradev.transport.channel import Array, Streams, bytes_of, copy_own
from paradev.transport.data_link import DataLink
from paradev.transport.hub import Hub
from paradev.transport.waiting import wait_until

_SHARED_BYTES = 16 << 10  # A reduction this small, over all ranks, rides with the fingerprints.
_FUSED_BYTES = 32 << 10  # Arrays smaller than this travel together.
_CHUNK_BYTES = 512 << 10  # Per peer and step of a reduction, so that it stays in the cache.
_WINDOW_BYTES = 4 << 20  # Per peer and step of a move, which bounds what MPI buffers.


Note: type = tuple
"""One rank's word to another: a call's number, a turn in it, and the content. It is a plain tuple
because a named one takes several times as long to pickle."""

_TOKEN = np.zeros(1, np.uint8)


class MessageChannel:
    def __init__(
        self,
        hub: Hub,
        addresses: dict[int, int],
        sequence: _native.Sequence,
        check: Callable[[], object],
    ) -> None:
        self._hub, self._addresses, self._sequence, self._check = hub, addresses, sequence, check
        self._link = DataLink(hub, addresses, check)
        self._notes: dict[tuple[int, int, int], Any] = {}
        self._scratch = np.empty(0, np.uint8)
        self._number = self._turn = 0
        self._has_leftovers = self._is_interrupted = False
        self.seat(list(addresses))

    def seat(self, peers: list[int]) -> None:
        """Sets the peers that take part, in rank order."""
        self._peers = peers
        self._rank, self._size = peers.index(self._hub.own), len(peers)
        self._others = [(self._rank + step) % self._size for step in range(1, self._size)]

    def deliver(self, peer: int, note: tuple[int, int, Any], body: object) -> None:
        number, turn, content = note
        if number >= self._sequence.number:
            self._notes[number, turn, peer] = content

    def share(self, fingerprint: int, data: bytes) -> list[bytes]:
        entries = self._all_gather((fingerprint, self._has_leftovers, data))
        self._heed_interrupt()
        fingerprints, leftovers, shared = zip(*entries, strict=True)
        if fingerprints.count(fingerprint) != self._size:
            raise _native.MismatchError
        if any(leftovers):
            sent, own = self._all_gather(dict(self._link.sent)), self._hub.own
            self._link.discard_leftovers(
                {self._peers[r]: sent[r].get(own, 0) for r in self._others}
            )
            self._has_leftovers = False
        return list(shared)

    def reduce(self, fingerprint: int, op: str, inputs: Streams, outputs: Streams) -> None:
        is_common = len(inputs) == 1
        kept = outputs[0 if is_common else self._rank]
        if sum(array.nbytes for arrays in inputs for array in arrays) * self._size <= _SHARED_BYTES:
            data = pickle.dumps([[array.tobytes() for array in arrays] for arrays in inputs])
            index = 0 if is_common else self._rank
            shared = [pickle.loads(theirs)[index] for theirs in self.share(fingerprint, data)]
            for output, *parts in zip(kept, *shared, strict=False):
                _native.fold(op, output, [np.frombuffer(part, output.dtype) for part in parts])
            return
        self.share(fingerprint, b"")
        for batch in _batches(inputs):
            sources = [_joined([arrays[i] for i in batch]) for arrays in inputs]
            source = sources[0 if is_common else self._rank]
            is_direct = bool(kept) and len(batch) == 1
            result = kept[batch[0]].reshape(-1) if is_direct else np.empty_like(source)
            if is_common and self._size == 2:  # Swapping it all moves no more, in half the steps.
                self._reduce_slices(op, [source, source], result, None)
            elif is_common:
                slices, results = _split(source, self._size), _split(result, self._size)
                self._reduce_slices(op, slices, results[self._rank], results)
            else:
                self._reduce_slices(op, sources, result, None)
            if kept and not is_direct:
                _spread(result, [kept[i] for i in batch])
        self._confirm(self._others, self._others)

    def move(self, fingerprint: int, sends: Streams, receives: Streams) -> None:
        if len(sends) == 1:
            outgoing = dict.fromkeys(self._others, _windows(_outgoing(sends[0])))
        else:
            outgoing = {rank: _windows(_outgoing(sends[rank])) for rank in self._others}
        small = {rank: [a for a in receives[rank] if a.nbytes < _FUSED_BYTES] for rank in outgoing}
        fused = {r: np.empty(sum(a.nbytes for a in small[r]), np.uint8) for r in outgoing}
        incoming = {rank: _windows([fused[rank], *_large(receives[rank])]) for rank in outgoing}
        for step in range(max(map(len, [*outgoing.values(), *incoming.values()]))):
            for rank in self._others:
                for window in incoming[rank][step : step + 1]:
                    self._link.receive(self._peers[rank], window)
                for window in outgoing[rank][step : step + 1]:
                    self._link.send(self._peers[rank], window)
            self._link.finish_receives()
            self._link.finish_sends()
            self._heed_interrupt()
        self._confirm([r for r in outgoing if outgoing[r]], [r for r in incoming if incoming[r]])
        copy_own(sends[0 if len(sends) == 1 else self._rank], receives[self._rank])
        for rank in self._others:
            _spread(fused[rank], [bytes_of(array) for array in small[rank]])

    def abandon(self) -> None:
        self._link.abandon()
        self._scratch = np.empty(0, np.uint8)  # MPI may still write to the old one.
        self._has_leftovers = True
        with self._hub.lock:
            number = self._sequence.number
            self._notes = {key: note for key, note in self._notes.items() if key[0] > number}

    def interrupt(self) -> None:
        self._is_interrupted = True

    def suspects(self) -> list[int]:
        return self._others

    def has_entered(self, rank: int) -> bool:
        return False

    def close(self) -> None:
        self._link.close()

    def _heed_interrupt(self) -> None:
        if self._is_interrupted:
            self._is_interrupted = False
            self._check()

    def _reduce_slices(
        self, op: str, slices: list[Array], own: Array, results: list[Array] | None
    ) -> None:
        """Folds every rank's `slices[self._rank]` into `own`, then fills in the other `results`.

        Data arrives in scratch space, because a receive may outlive a call that fails.
        """
        longest = max(map(len, slices))
        chunk = max(1, min(longest, _CHUNK_BYTES // own.itemsize))
        if len(self._scratch) < (needed := self._size * chunk * own.itemsize):
            self._scratch = np.empty(needed, np.uint8)
        scratch = np.ndarray((self._size, chunk), own.dtype, self._scratch)
        for start in range(0, longest, chunk):
            span = slice(start, start + chunk)
            parts = list(scratch[:, : len(own[span])])
            parts[self._rank] = slices[self._rank][span]
            self._swap([part[span] for part in slices], parts)
            _native.fold(op, own[span], parts)
            if results:
                targets = [result[span] for result in results]
                parts = [scratch[rank, : len(target)] for rank, target in enumerate(targets)]
                self._swap([own[span]] * self._size, parts)
                for rank in self._others:
                    targets[rank][:] = parts[rank]
            self._heed_interrupt()
        self._link.finish_sends()

    def _swap(self, sends: list[Array], receives: list[Array]) -> None:
        for rank in self._others:
            self._link.receive(self._peers[rank], receives[rank].view(np.uint8))
            self._link.send(self._peers[rank], sends[rank].view(np.uint8))
        self._link.finish_receives()

    def _confirm(self, receivers: list[int], senders: list[int]) -> None:
        """MPI may read a sender's array after its call has failed and the user has changed it.
        So data counts only once its sender says that it saw it off."""
        for rank in senders:
            self._link.receive(self._peers[rank], np.empty(1, np.uint8))
        for rank in receivers:
            self._link.send(self._peers[rank], _TOKEN)
        self._link.finish_receives()
        self._link.finish_sends()

    def _all_gather(self, entry: Any) -> list[Any]:
        """Each turn doubles what a rank knows, so the messages grow with log(size)."""
        known, size = [entry], self._size
        while (reach := len(known)) < size:
            turn = self._next_turn()
            self._tell((self._rank - reach) % size, turn, known[: size - reach])
            known += self._hear((self._rank + reach) % size, turn)
        return known[size - self._rank :] + known[: size - self._rank]

    def _next_turn(self) -> int:
        if self._number != self._sequence.number:
            self._number, self._turn = self._sequence.number, 0
        self._turn += 1
        return self._turn

    def _tell(self, rank: int, turn: int, content: Any) -> None:
        peer = self._peers[rank]
        self._hub.send(peer, self._addresses[peer], (self._number, turn, content))

    def _hear(self, rank: int, turn: int) -> Any:
        key = self._number, turn, self._peers[rank]
        wait_until(
            lambda: key in self._notes or (self._hub.receive() and key in self._notes), self._check
        )
        return self._notes.pop(key)


def _batches(inputs: Streams) -> list[list[int]]:
    """The indices of the arrays that travel together: large ones alone, small ones by dtype."""
    if len(inputs[0]) == 1:
        return [[0]]
    batches: dict[object, list[int]] = {}
    for index, arrays in enumerate(zip(*inputs, strict=True)):
        is_small = arrays[0].nbytes < _FUSED_BYTES
        batches.setdefault(arrays[0].dtype if is_small else index, []).append(index)
    return list(batches.values())


def _joined(arrays: list[Array]) -> Array:
    return arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def _split(flat: Array, count: int) -> list[Array]:
    share = -(-len(flat) // count)
    return [flat[rank * share : (rank + 1) * share] for rank in range(count)]


def _spread(flat: Array, targets: list[Array]) -> None:
    start = 0
    for target in targets:
        target.reshape(-1)[:] = flat[start : start + target.size]
        start += target.size


def _large(arrays: list[Array]) -> list[Array]:
    return [bytes_of(array) for array in arrays if array.nbytes >= _FUSED_BYTES]


def _outgoing(arrays: list[Array]) -> list[Array]:
    small = [bytes_of(array) for array in arrays if array.nbytes < _FUSED_BYTES]
    return ([_joined(small)] if small else []) + _large(arrays)


def _windows(buffers: list[Array]) -> list[Array]:
    return [
        buffer[start : start + _WINDOW_BYTES]
        for buffer in buffers
        for start in range(0, len(buffer), _WINDOW_BYTES)
    ]
