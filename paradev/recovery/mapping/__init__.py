"""`device.map` on a rank.

A map alternates between one collective and a round of work. The collective pools all that the
ranks hold (`stock.py`), and opens a deck of the items that still lack a result (`dealing.py`). In
the round each rank takes items from the deck, and sends each result to the next rank at once.

A loss ends the round. The survivors shrink the device, and the same collective then finds what is
left to do, so recovery has no path of its own. A death can let the last collective end on some
ranks only, so a map that may shrink ends with an agreement.

The user's code runs between the collectives, and never inside one. Its exception travels as part
of the stock, which leaves the device as it was.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from paradev.collectives.call import Call
from paradev.collectives.ledger import Manner
from paradev.collectives.membership import Purpose
from paradev.collectives.membership.consensus import Decision
from paradev.collectives.raised import Dumps
from paradev.diagnostics import tracing
from paradev.executor.context import Context
from paradev.process import launch
from paradev.process.frames import call_site
from paradev.process.ids import Member, Peer
from paradev.recovery.mapping.dealing import Deck, Round, open_deck
from paradev.recovery.mapping.stock import Parcel, Stock
from paradev.recovery.spares import Spares, unseen_by_spares
from paradev.recovery.state import checked_count
from paradev.recovery.transactions import comes_of_a_peer, shrink_parts
from paradev.status import (
    Code,
    DataLossError,
    InvalidArgumentError,
    StatusError,
    UnavailableError,
    name_ranks,
)

_BARRED = "the function given to map cannot make collectives: each item runs on one rank alone"

_log = logging.getLogger("paradev")
_serials = itertools.count()


def run(
    context: Context,
    spares: Spares,
    function: Callable[[Any], object],
    items: Iterable[object] | None,
    retries: int,
    dumps: Dumps | None = None,
) -> list[Any]:
    """Does `device.map`. `dumps` is another way to pickle items, results and exceptions."""
    group = context.group
    if spares.is_spare:  # On its way to the steps, it takes the job's results if it has them.
        theirs: list[Any] | None = context.blocking("map", lambda call: None)
        if theirs is not None:
            return theirs
    with unseen_by_spares(group):
        results = _Map(context, Stock(context.wrap, dumps), function, items, retries).run()
    if group.gate.spectator and not spares.is_spare:
        group.gate.spectator(Call(group.calls, "map"), results)
    return results


def call_function(function: Callable[[Any], object], item: object) -> object:
    """Below this frame is the user's code, which a controller's worker may interrupt."""
    return function(item)


class _Map:
    """One call of `device.map` on one rank. Only `_copies` is shared with message handlers."""

    def __init__(
        self,
        context: Context,
        stock: Stock,
        function: Callable[[Any], object],
        items: Iterable[object] | None,
        retries: int,
    ) -> None:
        self._context, self._group, self._membership = context, context.group, context.membership
        self._function, self._items, self._retries = function, items, retries
        self._stock, self._first_peer = stock, context.group.peers[0]
        self._copies: dict[int, Parcel] = {}
        """The results that this rank keeps for the one before it."""
        self._round: Round | None = None
        self._deck: Deck | None = None
        self._reported: set[Member] = set()
        self._lineage = [context]
        while parent := self._lineage[-1].parent:
            self._lineage.append(parent)
        is_in_step = any(each.group.step is not None for each in self._lineage)
        is_outermost = not (is_in_step or context.is_in_kernel)
        self._may_shrink = is_outermost and self._group.hub.survives_deaths

    def run(self) -> list[Any]:
        stock = self._stock
        try:
            if self._may_shrink:
                self._outlast_losses()
            else:
                self._finish()
        finally:
            self._close_round()
        if stock.failure:
            raise stock.error()
        if (killer := self._killer()) is not None:
            members = [member for member, index in stock.victims.items() if index == killer]
            raise UnavailableError(
                f"map: {stock.name(killer)} has used up retries={self._retries}: each rank that "
                f"ran it died, or ran past the device's timeout. The device goes on without "
                f"what was {name_ranks(members)} at launch."
            )
        return stock.take_results()

    def _finish(self) -> None:
        """Works until every item has a result or one has failed, unless the device fails."""
        while True:
            try:
                has_work = self._context.blocking("map", self._meet)
            except StatusError as error:
                self._name_items(error)
                raise
            if not has_work:
                return
            try:
                with self._collectives_barred():
                    if self._stock.items is None:
                        self._load()
                    else:
                        self._work()
            except BaseException as error:  # Ctrl-C, say, which waits for nobody.
                self._group.skip("map", error, call_site())
                raise

    def _meet(self, call: Call) -> bool:
        """Pools the stock, and opens the next round. Gives False if none is needed."""
        stock = self._stock
        call.facts["retries"] = checked_count(self._retries, "retries", 0)
        if not callable(self._function):
            raise InvalidArgumentError(f"map takes a function of one item: {self._function!r:.80}")
        with call.hub.lock:
            stock.results |= self._copies
            self._copies.clear()
        stock.pool(call)
        if stock.failure or self._killer() is not None:
            return False
        if stock.items is None:
            return True
        if not (missing := stock.missing()):
            return False
        self._close_round()
        self._round = Round(self._group, call.share((call.hub.own, next(_serials)))[0])
        self._round.handlers["result"] = lambda peer, result: self._copies.update([result])
        self._deck = open_deck(call, self._round, missing)
        return True

    def _load(self) -> None:
        """Reads the items on rank 0. If that was lost before it shared them, on the next rank."""
        group, stock = self._group, self._stock
        if group.rank != 0:
            return
        if group.hub.own == self._first_peer:
            stock.load(self._items, 0)
            return
        stock.load(() if self._items is None else self._items, 0)
        loss = "rank 0 was lost before it had shared its items"
        if stock.items:
            _log.warning("paradev: map takes the next rank's items, since %s", loss)
        elif not stock.failure:
            error = DataLossError(f"map: {loss}, and the next rank has passed none")
            stock.fail(error, -1, 0, "reading the items")

    def _work(self) -> None:
        group, stock, round_, deck = self._group, self._stock, self._round, self._deck
        assert round_
        assert deck
        self._report_victims()
        finished = None
        while True:
            group.hub.poll()
            group.check_open()
            index = None if round_.is_over() else deck.take()
            # Only now, or word of the item that is begun would wait behind a large result.
            if finished is not None and self._may_shrink and group.size > 1:
                round_.tell(round_.keeper, "result", (finished, stock.results[finished]))
            if index is None:
                return
            activity = "reading"
            try:
                item, activity = stock.item(index), "running"
                with tracing.map_item(index):
                    value, activity = call_function(self._function, item), "sending the result of"
                stock.results[index] = stock.packed(value)
            except Exception as error:
                # A send or a receive in the function fails with the device, through no fault.
                if not (round_.is_over() and comes_of_a_peer(error, [group])):
                    stock.fail(error, index, group.rank, f"{activity} {stock.name(index)}")
                    round_.stop()
                return
            except SystemExit as ending:
                ending.add_note(f"map: raised while running {stock.name(index)}")
                raise
            finished = index
            self._context.items_mapped += 1

    @contextlib.contextmanager
    def _collectives_barred(self) -> Iterator[None]:
        """Bars this device on all threads, and its relatives on this one: others may use theirs."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._group.gate.barring(_BARRED))
            for relative in self._lineage[-1].family():
                gate = relative.group.gate
                if relative.size > 1:
                    stack.callback(gate.bar_thread, gate.thread.barred_because)
                    gate.bar_thread(_BARRED)
            stack.callback(self._group.gate.take_failures)  # Ranks need not fail alike here.
            yield
            self._context.thread.queue.drain()

    def _close_round(self) -> None:
        if self._round:
            with self._group.hub.lock:
                self._round.handlers.clear()
        if self._deck:
            self._deck.close()
        self._round = self._deck = None

    # Losses

    def _outlast_losses(self) -> None:
        """Finishes on the ranks that are left, and returns only if all of them do."""
        failures, lossless_failures = self._group.failures, 0
        with launch.resilient(), contextlib.ExitStack() as stack:
            failures.expect_losses(True)
            stack.callback(failures.expect_losses, False)
            while True:
                size, trouble = self._group.size, self._attempt()
                if trouble is None:
                    return
                # Losses end with the ranks, but deadlines that evict nobody could go on for ever.
                lossless_failures += self._group.size == size
                if lossless_failures > self._retries:
                    raise trouble

    def _attempt(self) -> StatusError | None:
        """Gives what kept some rank from finishing, once the device is ready to try again."""
        group, membership = self._group, self._membership
        troubles: list[StatusError] = []

        def give_up(error: StatusError) -> None:
            if not comes_of_a_peer(error, [group]):
                raise error
            troubles.append(error)
            membership.interrupt(Code.ABORTED, "gave up a round of map")

        def stand_by_vote(error: StatusError) -> bool:
            give_up(error)
            return True

        peers = group.peers
        try:
            self._finish()
        except StatusError as error:
            give_up(error)
            decision = membership.decide_in_trouble(Purpose.MAP, False)
        else:
            decision = membership.decide(Purpose.MAP, True, stand_by_vote)
        if not decision.is_smooth:
            self._shrink(decision, peers)
        is_done = all(vote.content is True for vote in decision.votes.values())
        return None if is_done else troubles[0]

    def _shrink(self, decision: Decision, peers_before: list[Peer]) -> None:
        group, family = self._group, self._context.family()
        raised = {
            group.peers.index(peer): departure
            for peer, departure in decision.gone.items()
            if departure.manner is Manner.RAISED
        }
        fatal = group.failures.loss_error(raised, "map") if raised else None
        with contextlib.ExitStack() as stack:
            for context in family:
                stack.enter_context(context.pairs.keeping_messages())
            self._membership.excuse_deaths(decision, self._membership.adopt(decision))
            shrink_parts(family[1:])
        if fatal:
            raise fatal
        for peer, index in self._last_taken().items():
            if peer in peers_before and peer not in group.peers:
                self._stock.victims[group.messenger.member_of(peer)] = index

    def _last_taken(self) -> dict[Peer, int]:
        return self._deck.last_taken() if self._deck else {}

    def _killer(self) -> int | None:
        """Gives an item that has cost more ranks than it has retries."""
        indices = sorted(self._stock.victims.values())
        return next((index for index in indices if indices.count(index) > self._retries), None)

    def _report_victims(self) -> None:
        """Names each item before it runs again, since it may go on to end the last rank."""
        for member, index in self._stock.victims.items():
            if member not in self._reported and self._group.rank == 0:
                name = self._stock.name(index)
                _log.warning("paradev: map runs %s again: member %d was lost in it", name, member)
            self._reported.add(member)

    def _name_items(self, error: StatusError) -> None:
        """Says which items the ranks that an error blames were running."""
        if error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED):
            taken, peers = self._last_taken(), self._group.peers
            for rank, peer in enumerate(peers):
                if rank in error.ranks and peer in taken:
                    error.add_note(f"map: rank {rank} last began {self._stock.name(taken[peer])}")
