"""Steps on a device of one, with and without the two recoveries that it can have."""

import ctypes

import numpy as np
import pytest

import paradev


class Mishap(Exception):
    pass


def add_past_the_flag(array, index):
    """Adds 1 to an item of a read-only array, as compiled code could."""
    memory = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
    np.frombuffer(memory, array.dtype)[index] += 1


def take_steps(state, count, work=lambda state, step: None):
    with paradev.ParallelDevice() as device:
        for step in device.steps(state, count):
            with step:
                work(state, step)
    return state


def undo_a_step(state, work):
    def fail(state, step):
        work(state, step)
        raise Mishap

    with pytest.raises(Mishap):
        take_steps(state, state.committed_steps + 1, fail)


def disturbed(make, work, count, folder):
    """Each step is undone once, and is the first after a resume. `make` takes a checkpoint."""
    for done in range(count):
        state = take_steps(make(folder), done)
        undo_a_step(state, work)
        take_steps(state, done + 1, work)
    return take_steps(make(folder), count)


def warnings_in(caplog):
    found = [record.getMessage() for record in caplog.records if record.name == "paradev"]
    caplog.clear()
    return found
