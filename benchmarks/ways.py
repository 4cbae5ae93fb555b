"""The statements that a rank times for a row: paradev's, and those of mpi4py that do the same.

Each takes `x` and leaves its outcome in `result`. ranks/matrix.py gives them their variables.
"""

from rows import OBJECTS, OPS, PAIRS, Row

from paradev.collectives.catalog import COLLECTIVES

COUNTERPARTS = {
    "all_reduce": ("Allreduce", "allreduce"),
    "reduce": ("Reduce", "reduce"),
    "reduce_scatter": ("Reduce_scatter_block", None),
    "scan": ("Scan", "scan"),
    "all_gather": ("Allgather", "allgather"),
    "gather": ("Gather", "gather"),
    "broadcast": ("Bcast", "bcast"),
    "scatter": ("Scatter", "scatter"),
    "all_to_all": ("Alltoall", "alltoall"),
    "barrier": ("Barrier", None),
    "send": ("Send", "send"),
    "recv": ("Recv", "recv"),
    "recv_any": ("Recv", "recv"),
    "send_recv": ("Sendrecv", "sendrecv"),
}
"""For each call, mpi4py's method for buffers and its method for objects."""

_ALLOCATE = "result = empty(length, dtype)"


def ways(row: Row, rank: int) -> dict[str, str]:
    """Gives the statements by name. Of those whose names start with "mpi", the fastest counts."""
    if row.call not in COUNTERPARTS:
        raise LookupError(f"{row.call} has no rival: add it to COUNTERPARTS in benchmarks/ways.py")
    if row.call in PAIRS:
        found = _pair(row, rank)
    else:
        roots = range(row.size) if row.sample == "each-root" else [0]
        found = {
            "paradev": [_our_collective(row, rank, root) for root in roots],
            "mpi": [line for root in roots for line in _mpi_collective(row, rank, root)],
        }
    if row.has_yardstick:
        found["mpi started"] = _mpi_collective(row, rank, 0, starts=True)
        found["copy"] = ["result = x.copy()" if row.variant == "fresh" else "copyto(result, x)"]
    first = ["negative(x, x)"] if row.sample == "rewritten" else []
    return {name: "; ".join(first + lines) for name, lines in found.items()}


def _call(method: str, *arguments: str | bool) -> str:
    return f"{method}({', '.join(str(argument) for argument in arguments if argument)})"


def _sent(row: Row) -> str:
    """MPI takes no strided array, and reduces no derived datatype, so numpy packs it."""
    return "ascontiguousarray(x)" if row.sample == "strided" else "x"


def _our_collective(row: Row, rank: int, root: int) -> str:
    record = COLLECTIVES[row.call]
    is_object, has_result = row.sample in OBJECTS, record.has_result(rank, {"root": root})
    x = "result" if row.variant in ("out=x", "in_place") else "x"
    if record.from_root and rank != root and x == "x":
        x = "None"
    if not has_result:
        x = "x"
    call = _call(
        f"device.{row.call}",
        row.call != "barrier" and x,
        row.sample in OPS and repr(row.sample),
        row.sample == "object" and bool(record.reduced_dtype) and "max",
        root != 0 and f"root={root}",
        is_object and not record.keeps_shape and "parts=True",
        row.variant in ("out", "out=x") and has_result and "out=result",
        row.variant == "in_place" and "in_place=True",
        row.sample in ("wait", "overlap") and "wait=False",
    )
    call += ".join()" if row.sample == "wait" else ""
    return f"result = {call}" if row.variant == "fresh" and has_result else call


def _mpi_collective(row: Row, rank: int, root: int, starts: bool = False) -> list[str]:
    record = COLLECTIVES[row.call]
    method, for_objects = COUNTERPARTS[row.call]
    has_input = rank == root or not record.from_root
    if row.sample in OBJECTS:
        op = row.sample == "object" and bool(record.reduced_dtype) and "max"
        return ["result = " + _call(f"comm.{for_objects}", "x" if has_input else "None", op)]

    has_result = row.call != "barrier" and record.has_result(rank, {"root": root})
    is_fresh, is_in_place = row.variant == "fresh", row.variant in ("out=x", "in_place")
    before = [_ALLOCATE] if is_fresh and has_result else []
    after = ["result /= comm.size"] if row.sample == "mean" else []
    buffers = [_sent(row) if has_input else "None", "result" if has_result else "None"]
    if row.call == "barrier":
        buffers = []
    elif row.call == "broadcast":  # It has one buffer, so a root that wants a result copies.
        buffers = ["result"]
        if has_input and not is_in_place:
            before = ["result = x.copy()" if is_fresh else "copyto(result, x)"]
    elif is_in_place and has_result:
        buffers[0] = "IN_PLACE"
    elif row.dtype == "float16" and record.reduced_dtype:  # Not every MPI can add it.
        buffers[0], before = "IN_PLACE", ["result = x.astype('float32')"]
        after = ["result = result.astype(dtype)"]

    if starts or row.sample in ("wait", "overlap"):
        method = f"I{method.lower()}"
        if buffers[:1] == ["ascontiguousarray(x)"]:  # A request may not keep its buffer alive.
            before, buffers[0] = [*before, f"packed = {buffers[0]}"], "packed"
    call = _call(
        f"comm.{method}", *buffers, row.sample in OPS and "op", root != 0 and f"root={root}"
    )
    return [*before, call + (".Wait()" if starts or row.sample == "wait" else ""), *after]


def _pair(row: Row, rank: int) -> dict[str, list[str]]:
    """`send_recv` goes round a ring. Otherwise each even rank sends to the next, which answers
    unless the row is `send`'s."""
    method = "comm." + COUNTERPARTS[row.call][row.sample in OBJECTS]
    is_fresh, is_object = row.variant == "fresh", row.sample in OBJECTS
    assign, out = ("result = ", "") if is_fresh else ("", ", out=result")
    allocate = [_ALLOCATE] if is_fresh else []

    if row.call == "send_recv":
        right, left = (rank + 1) % row.size, (rank - 1) % row.size
        x = "result" if row.variant == "out=x" else "x"
        if is_object:
            theirs = [f"result = {method}(x, {right}, source={left})"]
        elif row.variant == "out=x":
            theirs = [f"{method}_replace(result, {right}, 0, {left})"]
        else:
            theirs = [*allocate, f"{method}({_sent(row)}, {right}, 0, result, {left})"]
        ours = f"{assign}device.send_recv({x}, dest={right}, source={left}{out})"
        return {"paradev": [ours], "mpi": theirs}

    peer = rank ^ 1
    sends = {
        "paradev": [f"device.send(x, {peer})"],
        "mpi": [f"comm.{'send' if is_object else 'Send'}({_sent(row)}, {peer})"],
    }
    ours, source = f"{assign}device.recv({peer}{out})", str(peer)
    if row.call == "recv_any":
        ours, source = "source, result = device.recv_any()", "ANY_SOURCE, 0, status"
    theirs = [*allocate, f"comm.Recv(result, {source})"]
    if is_object:
        theirs = [f"result = comm.recv(None, {source})"]
    receives = {"paradev": [ours], "mpi": theirs}

    first, then = (receives, sends) if rank % 2 else (sends, receives)
    return first if row.call == "send" else {name: first[name] + then[name] for name in first}
