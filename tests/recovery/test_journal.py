"""Long containers are rolled back wherever they were changed, at no cost in Python for the rest."""

import copy
import sys
import weakref
from collections import OrderedDict

import numpy as np
import pytest

import paradev
from paradev.checkpoints import digest, encode

ITEMS = {
    "floats": lambda n: n / 2,
    "numpy floats": np.float32,
    "tuples": lambda n: (n, n / 2),
    "dicts": lambda n: {"step": n, "loss": n / 2},
    "lists": lambda n: [n, n / 2],
    "arrays": lambda n: np.full(1, n),
    "nests": lambda n: {"a": ([n], n)},
}


def edit(rng, container, make):
    """One change of any kind, at any depth."""
    is_list = isinstance(container, list)
    keys = range(len(container)) if is_list else list(container)
    fresh, choice = int(rng.integers(10**9)), rng.integers(7) if container else 0
    key = keys[rng.integers(len(keys))] if container else None
    if choice == 0:
        container.append(make(fresh)) if is_list else container.update({fresh: make(fresh)})
    elif choice == 1:
        del container[key]
    elif choice == 2 and isinstance(container, OrderedDict):
        container.move_to_end(key)
    elif choice == 2 and is_list:
        container.insert(key, container.pop())
    elif choice > 3 and isinstance(item := container[key], dict | list | tuple):
        inner = item[0] if isinstance(item, tuple) else item
        if isinstance(inner, dict | list):
            edit(rng, inner, make)
    else:
        container[key] = make(fresh)


@pytest.mark.parametrize("kind", [list, dict, OrderedDict])
@pytest.mark.parametrize("items", ["floats", "dicts", "nests"])
def test_any_edit_of_a_long_container_is_undone_or_kept(kind, items):
    make, values = ITEMS[items], map(ITEMS[items], range(300))
    plain = kind(values if kind is list else enumerate(values))
    state = paradev.State({"x": plain})
    store = state._store
    for seed in range(60):
        store.mark()
        commits = seed % 3
        for target in [state.x, plain] if commits else [state.x]:
            rng = np.random.default_rng(seed)
            for _ in range(seed % 5):
                edit(rng, target, make)
        if seed % 7 == 0:
            state.x = copy.copy(state.x)
        store.freeze()
        if not commits:
            store.roll_back()
        store.unmark()
        assert type(state.x) is kind
        assert repr(state.x) == repr(plain), seed


def lines_run_by(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("items", ITEMS)
def test_a_step_runs_no_python_for_the_items_that_it_leaves_alone(items):
    def cost(length):
        state = paradev.State({"log": list(map(ITEMS[items], range(length)))})

        def step():
            state._store.mark()
            state.log.append(ITEMS[items](1))
            state.log[length // 2] = ITEMS[items](2)
            state._store.live_fields()
            state._store.freeze()
            state._store.unmark()

        for _ in range(3):
            step()
        return lines_run_by(step)

    assert cost(2000) == cost(20)


@pytest.mark.parametrize("items", ["floats", "numpy floats", "tuples", "dicts", "lists"])
def test_a_history_is_saved_and_hashed_with_no_python_for_each_item(items):
    def cost(length):
        log = list(map(ITEMS[items], range(length)))
        digest(log)
        return lines_run_by(lambda: (digest(log), encode(log, "log")))

    assert cost(5000) == cost(2000)


def test_what_has_left_the_state_is_neither_undone_nor_kept_alive():
    state = paradev.State({"x": [{"w": np.ones(2)}, []]})
    array, inner = weakref.ref(state.x[0]["w"]), state.x[1]
    state.x.clear()
    state._store.mark()
    inner.append({1})
    state._store.freeze()
    state._store.roll_back()
    assert (array(), inner) == (None, [{1}])


def test_a_container_that_holds_itself_is_refused_and_undone():
    state = paradev.State({"x": []})
    state._store.mark()
    state.x.append(state.x)
    with pytest.raises(paradev.InvalidArgumentError, match=r"state.x\[0\].*contains itself"):
        state._store.freeze()
    state._store.roll_back()
    assert state.x == []
