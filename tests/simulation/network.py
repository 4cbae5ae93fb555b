"""What MPI and the kernel give a rank, in memory: messages, and news of deaths."""

import ctypes
import itertools
import math
import os
from collections import defaultdict, deque
from functools import partial

import numpy as np

from paradev.native import _native
from paradev.transport.mailbox import FIRST_FREE_TAG
from paradev.transport.mpi import WireError
from paradev.transport.peers import ProcessInfo


class Network:
    """Keeps order per pair and tag, and no other."""

    def __init__(self, world):
        self._world = world
        self._queues = [defaultdict(deque) for _ in world.hosts]  # by receiver, then (sender, tag)
        self._receives = [defaultdict(deque) for _ in world.hosts]
        self._notices = [{} for _ in world.hosts]  # when each rank hears of each death
        self._side, self._heals_at = frozenset(), 0.0
        self._lags = {}  # by sender and receiver, when messages move again

    def send(self, source, dest, tag, data):
        queue = self._queues[dest][source, tag]
        arrival = max(self._arrival(source, dest), queue[-1][0] if queue else 0)
        queue.append((arrival, data))
        self._world.processes[dest].expect(arrival)

    def post(self, source, dest, tag, into):
        receive = Receive(self, source, dest, into, self._receives[dest][source, tag])
        receive.line.append(receive)
        return receive

    def match(self, dest):
        for key, queue in self._queues[dest].items():
            receives = self._receives[dest][key]
            while queue and receives and queue[0][0] <= self._world.now:
                receives.popleft().fill(queue.popleft()[1])

    def bury(self, dead, loses_messages):
        for dest, queues in enumerate(self._queues):
            self._notices[dest][dead] = self._arrival(dead, dest)
            self._world.processes[dest].expect(self._notices[dest][dead])
            for (source, _), queue in queues.items():
                if source == dead and loses_messages:
                    under_way = sum(arrival > self._world.now for arrival, _ in queue)
                    for _ in range(self._world.random.randint(0, under_way)):
                        queue.pop()

    def partition(self, side, seconds):
        """Holds back all that would cross, news of deaths included."""
        self._side, self._heals_at = frozenset(side), self._world.now + seconds

    def lag(self, source, dest, seconds):
        self._lags[source, dest] = self._world.now + seconds

    def known_dead(self, rank):
        return [dead for dead, when in self._notices[rank].items() if when <= self._world.now]

    def next_event(self, rank, after):
        times = [when for queue in self._queues[rank].values() for when, _ in queue]
        times += self._notices[rank].values()
        return min([when for when in times if when > after], default=math.inf)

    def is_cut(self, source, dest):
        return (source in self._side) != (dest in self._side) and self._world.now < self._heals_at

    def _arrival(self, source, dest):
        start = self._heals_at if self.is_cut(source, dest) else self._world.now
        return max(start, self._lags.get((source, dest), 0)) + self._world.delay()


class Done:
    """A request that is over. Like MPI's, it is then false."""

    def __bool__(self):
        return False

    def test(self):
        return True


class Receive:
    def __init__(self, network, source, dest, into, line):
        self.source, self.line = source, line
        self._network, self._dest, self._into = network, dest, into
        self.is_filled = self.is_cancelled = self.is_over = False

    def __bool__(self):
        return not self.is_over

    def fill(self, data):
        assert len(data) <= len(self._into), "a message met a receive that was not meant for it"
        self._into[: len(data)] = np.frombuffer(data, np.uint8)
        self.is_filled = True

    def test(self):
        if not self.is_over:
            self._network.match(self._dest)
            self.is_over = self.is_filled or self.is_cancelled
            if not self.is_over and self.source in self._network.known_dead(self._dest):
                self.is_over = True
                raise WireError("the peer has died")
        return self.is_over

    def cancel(self):
        self._network.match(self._dest)
        if self in self.line:
            self.line.remove(self)
            self.is_cancelled = True


class Ping:
    """Done once the peer is running and within reach, whatever its script is doing."""

    def __init__(self, process, peer):
        self._world, self._source, self._peer = process.world, process.member, peer

    def test(self):
        network, peer = self._world.network, self._world.processes[self._peer]
        if self._peer in network.known_dead(self._source):
            raise WireError("the peer has died")
        is_running = not peer.fate and peer.frozen_until <= self._world.now
        return is_running and peer.answers_pings and not network.is_cut(self._source, self._peer)


class Wire:
    """Stands in for `paradev.transport.mpi.Wire`."""

    is_world, largest_tag = True, 1 << 20
    survives_deaths = True

    def __init__(self, process):
        self._process, self._network = process, process.world.network
        self.rank, self.size = process.member, len(process.world.hosts)
        self.spares, self.lifelines = process.world.spares, Lifelines(process)
        host = process.world.hosts[self.rank]
        self.process = ProcessInfo(self.rank, host, host, os.getpid(), frozenset({self.rank}), host)
        self.library = Library(self)
        self.native = _native.Wire(self.library.addresses, 0, 0, True, 0.0)

    def open(self, wait_for):
        pass

    def is_done(self, request):
        return request.test()

    def piece_bytes(self, one_host):
        return 63_488

    def send(self, peer, tag, data):
        self._process.before_sending()
        if peer in self.failed_peers():
            raise WireError("the peer has died")
        self._process.traffic.append((peer, len(data)))
        self._network.send(self.rank, peer, tag, bytes(data))
        return Done()

    def receive(self, peer, tag, into):
        return self._network.post(peer, self.rank, tag, into)

    def ping(self, peer, tag):
        self._process.before_sending()
        return Ping(self._process, peer)

    def answer_pings(self, tag):
        self._process.answers_pings = True

    def stop_answering(self, dead):
        self._process.answers_pings = False

    def choose_done(self, requests):
        """Gives the index of a receive that has completed or failed, or else -1."""
        self._network.match(self.rank)
        dead = self.failed_peers()
        ready = [r for r in requests if r.is_filled] or [r for r in requests if r.source in dead]
        return requests.index(self._process.world.random.choice(ready)) if ready else -1

    def failed_peers(self):
        return self._network.known_dead(self.rank)

    def free(self):
        pass


class Library:
    """Stands in for MPI's C functions, on a wire."""

    _INT, _POINTER = ctypes.c_int, ctypes.POINTER(ctypes.c_int)
    _POST = ctypes.CFUNCTYPE(_INT, ctypes.c_void_p, *[_INT] * 5, _POINTER)
    _TEST = ctypes.CFUNCTYPE(_INT, _POINTER, _POINTER, ctypes.c_void_p)
    _TEST_ANY = ctypes.CFUNCTYPE(_INT, _INT, _POINTER, _POINTER, _POINTER, ctypes.c_void_p)
    _CANCEL = ctypes.CFUNCTYPE(_INT, _POINTER)

    def __init__(self, wire):
        self._wire = wire
        self._requests, self._handles, self._held = {}, itertools.count(), None
        self._functions = [
            self._POST(partial(self._call, self._post, self._send)),
            self._POST(partial(self._call, self._post, wire.receive)),
            self._TEST(partial(self._call, self._test)),
            self._TEST_ANY(partial(self._call, self._test_any)),
            self._CANCEL(partial(self._call, lambda handle: self._requests[handle[0]].cancel())),
        ]
        self.addresses = [ctypes.cast(f, ctypes.c_void_p).value for f in self._functions]

    def raise_held(self):
        """A fault's exception cannot cross C, where it looks like the death of the peer."""
        error, self._held = self._held, None
        if error:
            raise error

    def _call(self, function, *arguments):
        try:
            function(*arguments)
        except WireError:
            return 1
        except BaseException as error:
            self._held = error
            return 1
        return 0

    def _post(self, post, address, count, datatype, peer, tag, comm, handle):
        handle[0] = next(self._handles)
        data = np.frombuffer((ctypes.c_char * count).from_address(address), np.uint8)
        self._requests[handle[0]] = post(peer, tag, data)

    def _send(self, peer, tag, data):
        try:
            return self._wire.send(peer, tag, data)
        except MemoryError:
            if tag >= FIRST_FREE_TAG:
                raise
            return self._wire.send(peer, tag, data)  # A letter has its memory by now.

    def _test_any(self, count, handles, index, is_done, status):
        requests = [self._requests[handle] for handle in handles[:count]]
        index[0], is_done[0] = self._wire.choose_done(requests), False
        if index[0] >= 0:
            self._test([handles[index[0]]], is_done, status)

    def _test(self, handle, is_done, status):
        is_done[0] = self._requests[handle[0]].test()
        if is_done[0]:
            del self._requests[handle[0]]


class Lifelines:
    """Stands in for `paradev.transport.peers.Lifelines`."""

    def __init__(self, process):
        self._member, self._world, self._watched = process.member, process.world, set()

    def watch(self, peer, pid):
        self._watched.add(peer)

    def forget(self, peer):
        self._watched.discard(peer)

    def ended(self):
        return [p for p in self._world.network.known_dead(self._member) if p in self._watched]

    def kill(self, peer):
        if peer in self._watched:
            self._world.processes[peer].die("evicted")
        return peer in self._watched
