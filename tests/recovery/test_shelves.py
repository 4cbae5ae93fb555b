"""The rules of safe points and the files that hold them, without ranks."""

import random
from collections import Counter

import numpy as np
import pytest

from paradev.checkpoints import encode
from paradev.collectives.membership.agenda import Stamp
from paradev.process import syscalls
from paradev.recovery.safe_points import pieces, protocol
from paradev.recovery.safe_points.shelf import Shelf
from paradev.transport.topology import Topology


@pytest.mark.parametrize("seed", range(3))
def test_a_file_gives_back_the_last_safe_point_however_blocks_grow_and_writes_end(seed):
    draw, descriptor = np.random.default_rng(seed), syscalls.memfd_create("shelf")
    shelf, last, held, most = Shelf(descriptor), None, {}, 0
    for number in range(40):
        keys = [key for key in range(6) if key not in held or draw.random() < 0.6]
        new = {key: draw.integers(0, 99, int(10 ** draw.uniform(0, 5.5)))[::-1] for key in keys}
        packed = {("u", key): pieces.UNCHANGED for key in held}
        packed |= {("u", key): pieces.pack(encode(new[key], "block")) for key in new}
        shelf.clear(last)
        for fragment in pieces.fragments(packed):
            shelf.put(fragment)
        most = max(most, sum(array.nbytes for array in [*held.values(), *new.values()]))
        if draw.random() < 0.8:
            shelf.fill(protocol.Point(Stamp(0, 0, number), "", number, False, ()))
            if draw.random() < 0.8:
                shelf.count()
                last, held = Stamp(0, 0, number), held | new
        if draw.random() < 0.1:
            shelf.trim(last)
        shelf = Shelf(descriptor) if draw.random() < 0.3 else shelf
        read = pieces.assembled(pieces.fragments(Shelf(descriptor).pieces(last)))
        found = {key: pieces.unpack(data).decode() for (_, key), data in read}
        np.testing.assert_equal(found, held)
        assert shelf.held_bytes <= most + 2**17
    shelf.close()


def test_a_rank_that_missed_the_agreement_notes_it_before_it_gives_up_the_point_before():
    descriptor = syscalls.memfd_create("shelf")
    first, second = (protocol.Point(Stamp(0, 0, step), "", step, False, ()) for step in (0, 1))
    killed = Shelf(descriptor)
    killed.clear(None)
    killed.fill(first)
    killed.count()
    killed.clear(first.stamp)
    killed.fill(second)

    Shelf(descriptor).clear(second.stamp)  # A restart resumed from it, on another host's word.
    found = protocol.choose(Topology("a"), [Shelf(descriptor).sightings("")], "", [])
    killed.close()
    assert found
    assert found.point == second


def test_second_copies_lie_on_another_host_and_are_spread_evenly():
    for seed in range(300):
        draw = random.Random(seed)
        hosts = ["a", "b", *draw.choices("abcd", k=draw.randrange(9))]
        partners = protocol.partners(Topology(hosts))
        assert all(hosts[partners[rank]] != host for rank, host in enumerate(hosts))
        largest = max(Counter(hosts).values())
        assert max(Counter(partners.values()).values()) == -(-largest // (len(hosts) - largest))


@pytest.mark.parametrize("step", [0.01, 1, 9.9, 10.1, 14.9, 19.9, 20.1, 100])
def test_auto_takes_under_a_twentieth_of_the_time_and_waits_no_longer_than_it_must(step):
    steps = next(n for n in range(1, 10**4) if protocol.is_due(1.0, n * step, step))
    assert 1 / (1 + steps * step) < 0.05
    assert steps == 1 or steps * step <= 40
