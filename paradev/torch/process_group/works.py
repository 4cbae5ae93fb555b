"""The order in which a group's calls run, and the handles that torch gets for them.

A call that is not to wait becomes one ticket in its device's line, which converts the tensors,
makes the device's calls and completes the future. So nothing has to wait for a `wait`.

A future's callback may make collectives, as PowerSGD's do. If a race decided when it runs, those
would stand at different places on different ranks. So a callback has a ticket too: it runs after
all that was issued before it was added, and before all that is issued later.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from paradev.collectives.line import is_from_signal
from paradev.collectives.targets import copy_into
from paradev.core.pending import PendingOp
from paradev.executor.pending_calls import PendingCall
from paradev.parallel_device import ParallelDevice
from paradev.process.frames import call_site
from paradev.status import FailedPreconditionError
from paradev.torch import background
from paradev.torch.process_group.entries import entry, seconds
from paradev.torch.process_group.transfers import Options, Staged

Body = Callable[[ParallelDevice], None]

# With no core to spare, a bucket waits so long for the end of its pass to run it.
_BUCKET_SECONDS = 1.0

_in_backward: list[PendingOp] = []


class Lane:
    """Runs calls on a device in the order of their issue, from whichever threads they come."""

    def __init__(self, device: ParallelDevice) -> None:
        assert device._local
        self.device, self._group, self._context = device, device._group, device._local.context
        self.line = device._group.line
        # Held for a call outside the line, so that no ticket can begin beside it.
        self._lock = threading.RLock()

    def run(
        self, kind: str, body: Body, results: list[Tensor], options: Options, event: Event | None
    ) -> Done:
        make = functools.partial(self._make, kind, body, results, event)
        if self.line.is_inside:  # A callback's call would otherwise wait behind its own caller.
            return Done(make())
        if not options.is_async and threading.get_ident() == self._group.gate.owner:
            with self._lock:
                if self.line.tickets and not options.timeout:  # They may write what it reads.
                    self.line.drain()
                return Done(make())
        # Running a bucket here would be as fast, but its peers may first need more of this pass.
        is_put_off = options.is_bucket and background.lacks_a_core(self.device)
        self.line.rests_until = time.monotonic() + _BUCKET_SECONDS if is_put_off else 0
        return Running(results, OrderedFuture(self, kind, make))

    def issue(self, kind: str, work: Callable[[], None]) -> PendingCall:
        """Its calls bear no thread's name, so ranks may differ in the thread that issues it."""
        group = self._group
        group.check_open()
        if barred := group.gate.thread.barred_because or group.gate.barred_because:
            raise FailedPreconditionError(barred)
        if self._context.thread.queue.unfinished:
            self._context.thread.queue.drain()
        pending = PendingCall(self.line, kind, call_site())
        pending.work = work
        if self.line.is_inside:  # The lock's holder may be waiting for this thread.
            group.issue(pending)
        else:
            with self._lock:
                group.issue(pending)
        return pending

    def _make(
        self, kind: str, body: Body, results: list[Tensor], event: Event | None
    ) -> list[Tensor]:
        number = self._group.sequence.number
        try:
            body(self.device)
        except Exception as error:
            if self._group.sequence.number == number:  # The peers have to hear of a bad argument.
                self._context.fail_collective(kind, error)
            raise
        finally:
            if event:
                event.end()
        return results


class Event:
    """A call in the profile that torch is taking."""

    def __init__(self, title: str, inputs: list[Tensor]) -> None:
        record = torch.autograd._record_function_with_args_enter(title, *inputs)
        self._ended = Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)

    def end(self) -> None:
        """The profiler takes an event for asynchronous only if another thread ends it."""
        if not self._ended.done():
            thread = threading.Thread(target=self._ended.set_result, args=[None])
            thread.start()
            thread.join()


class OrderedFuture(Future):  # type: ignore[misc]
    """The result of work that has a ticket."""

    def __init__(self, lane: Lane, kind: str, work: Callable[[], object]) -> None:
        super().__init__()
        self._lane = lane
        self.pending = lane.issue(kind, functools.partial(self._complete, work))

    def _complete(self, work: Callable[[], object]) -> None:
        try:
            value = _entered(work)
        except Exception as error:
            if not is_from_signal(error):  # The line may run the work again after such a one.
                self.set_exception(error)
            raise
        self.set_result(value)

    @entry
    def wait(self) -> Any:
        if not (self.done() and self._lane.line.is_inside):
            self.pending.join()
        return super().wait()

    @entry
    def then(self, callback: Callable[[Future], object]) -> Future:
        add = functools.partial(super().then, callback)
        return self._queue(lambda: add().wait()) or add()

    @entry
    def add_done_callback(self, callback: Callable[[Future], None]) -> None:
        add = functools.partial(super().add_done_callback, callback)
        if not self._queue(add):
            add()

    def _queue(self, add: Callable[[], object]) -> Future | None:
        """Gives a callback a ticket, unless it can run at once."""
        if self.done():
            self._pass_on_error()
            return None
        has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def work() -> object:
            self._pass_on_error()
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                return add()

        return OrderedFuture(self._lane, "a future's callback", work).handed_out()

    def _pass_on_error(self) -> None:
        """Leaves the ticket's error to a callback, or raises it if the ticket was cancelled."""
        if not self.done():
            self.pending.join()
        elif self.pending is not self._lane.line.own_turn:
            background.first_failure([self.pending])

    def handed_out(self) -> Future:
        if torch._C._current_graph_task_id() != -1:
            # DistributedDataParallel waits on the future in C++, and would take our error for its
            # value. This runs just before, at the end of the backward pass.
            _in_backward.append(self.pending)
            torch.autograd.Variable._execution_engine.queue_callback(_raise_failure_of_backward)
        return self


@entry
def _entered(work: Callable[[], object]) -> object:
    return work()


@entry
def _raise_failure_of_backward() -> None:
    started, _in_backward[:] = list(_in_backward), []
    if failure := background.first_failure(started):
        raise failure


class Done(dist.Work):  # type: ignore[misc]
    """The handle of a call that has finished."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    @entry
    def get_future(self) -> Future:
        future = Future()
        future.set_result(self.result())
        return future


class Running(Done):
    """The handle of a collective in the line."""

    def __init__(self, tensors: list[Tensor], future: OrderedFuture) -> None:
        super().__init__(tensors)
        self._future = future

    @entry
    def wait(self, timeout: timedelta | None = None) -> bool:
        self._future.pending.join(seconds(timeout))
        return True

    @entry
    def is_completed(self) -> bool:
        return self._future.pending.done

    @entry
    def get_future(self) -> Future:
        return self._future.handed_out()


class Receiving(Done):
    """The handle of a receive. A `source` of None is any, until the message has come."""

    def __init__(
        self,
        device: ParallelDevice,
        tensor: Tensor,
        source: int | None,
        name: str,
        event: Event | None,
    ) -> None:
        super().__init__([tensor])
        self._staged: Staged | None = Staged(tensor, is_read=False)
        self._source, self._event = source, event
        self._pending: PendingOp = (
            device.recv_any(name=name, wait=False)
            if source is None
            else device.recv(source, out=self._staged.array, name=name, wait=False)
        )

    @entry
    def wait(self, timeout: timedelta | None = None) -> bool:
        found = self._pending.join(seconds(timeout))
        if self._staged:
            if self._source is None:
                copy_into(self._staged.array, found[1])
                self._source = found[0]
            self._staged.write_back()
            self._staged = None
            if self._event:
                self._event.end()
        return True

    @entry
    def is_completed(self) -> bool:
        if not self._pending.done:
            return False
        return background.first_failure([self._pending]) is not None or self.wait()

    def source_rank(self) -> int | None:
        return self._source

    _source_rank = source_rank
