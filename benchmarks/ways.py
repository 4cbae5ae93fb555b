"""The statements that a rank times for a row: paradev's, and those of mpi4py that do the same.

Each takes `x` and leaves its outcome in `result`. ranks/matrix.py gives them their variables.
"""

from rows import KIB, OBJECTS, OPS, PAIRS, Row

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

Ways = dict[str, list[str]]

_ALLOCATE = "result = empty(length, dtype)"


def ways(row: Row, rank: int) -> dict[str, str]:
    """Gives the statements by name. Of those whose names share a first word, the fastest counts."""
    if row.call not in COUNTERPARTS:
        raise LookupError(f"{row.call} has no rival: add it to COUNTERPARTS in benchmarks/ways.py")
    of_kind = _ring if row.call == "send_recv" else _couple if row.call in PAIRS else _collective
    first = ["negative(x, x)"] if row.sample == "rewritten" else []
    return {name: "; ".join(first + lines) for name, lines in of_kind(row, rank).items()}


def _sent(row: Row) -> str:
    """mpi4py takes no strided array, and MPI reduces no derived datatype, so numpy packs it."""
    return "ascontiguousarray(x)" if row.sample == "strided" else "x"


def _collective(row: Row, rank: int) -> Ways:
    roots = range(row.size) if row.sample == "each-root" else [0]
    starts = row.sample in ("wait", "overlap")
    found = {
        "paradev": [_ours(row, rank, root, starts) for root in roots],
        "mpi": [line for root in roots for line in _theirs(row, rank, root, starts)],
    }
    is_large_broadcast = row.call == "broadcast" and row.nbytes >= 64 * KIB
    if row.has_yardstick or (is_large_broadcast and not starts):
        found["mpi started"] = [line for root in roots for line in _theirs(row, rank, root, True)]
    if row.has_yardstick:
        found["copy"] = ["copyto(room, x)"]
        if row.nbytes <= 256 * KIB:  # Here memcpy's speed can hang on where its target lies.
            found["copy fresh"] = ["x.copy()"]
    return found


def _ours(row: Row, rank: int, root: int, starts: bool) -> str:
    record = COLLECTIVES[row.call]
    has_result = record.has_result(rank, {"root": root})
    x = "None" if record.from_root and rank != root else "x"
    if row.is_in_place and has_result:
        x = "result"
    is_passed = {
        x: row.call != "barrier",
        repr(row.sample): row.sample in OPS,
        "max": row.folds_objects,
        f"root={root}": root != 0,
        "parts=True": row.sample in OBJECTS and not record.keeps_shape,
        "out=result": row.variant in ("out", "out=x") and has_result,
        "in_place=True": row.variant == "in_place",
        "wait=False": starts,
    }
    call = f"device.{row.call}({', '.join(word for word in is_passed if is_passed[word])})"
    call += ".join()" if row.sample == "wait" else ""
    return f"result = {call}" if row.variant == "fresh" and has_result else call


def _theirs(row: Row, rank: int, root: int, starts: bool) -> list[str]:
    record = COLLECTIVES[row.call]
    method, for_objects = COUNTERPARTS[row.call]
    has_input = rank == root or not record.from_root
    if row.sample in OBJECTS:
        op = ", max" if row.folds_objects else ""
        return [f"result = comm.{for_objects}({'x' if has_input else None}{op})"]

    has_result = row.call != "barrier" and record.has_result(rank, {"root": root})
    before = [_ALLOCATE] if row.variant == "fresh" and has_result else []
    meanwhile, after = [], ["result /= comm.size"] if row.sample == "mean" else []
    arguments = [_sent(row) if has_input else "None", "result" if has_result else "None"]
    if row.call == "barrier":
        arguments = []
    elif row.call == "broadcast":
        arguments = ["result"]
        if has_input and not row.is_in_place:  # It has one buffer, so the root copies its own.
            copy = "result = x.copy()" if row.variant == "fresh" else "copyto(result, x)"
            if row.sample == "strided":
                before = [copy]
            else:
                before, arguments, meanwhile = [], ["x"], [copy]
    elif row.is_in_place and has_result:
        arguments[0] = "IN_PLACE"
    elif row.dtype == "float16" and record.reduced_dtype:  # Not every MPI can add it.
        arguments[0] = "IN_PLACE"
        before, after = ["result = x.astype('float32')"], ["result = result.astype(dtype)"]
    elif starts and row.sample == "strided":  # The packed copy must outlive the request.
        before.append(f"packed = {arguments[0]}")
        arguments[0] = "packed"
    arguments += ["op"] if row.sample in OPS else []
    arguments += [f"root={root}"] if root else []

    if not starts:
        return [*before, f"comm.{method}({', '.join(arguments)})", *meanwhile, *after]
    start = f"comm.I{method.lower()}({', '.join(arguments)})"
    if row.sample == "overlap":
        return [start]
    return [*before, f"request = {start}", *meanwhile, "request.Wait()", *after]


def _ring(row: Row, rank: int) -> Ways:
    right, left = (rank + 1) % row.size, (rank - 1) % row.size
    arguments = f"{'result' if row.is_in_place else 'x'}, dest={right}, source={left}"
    ours = f"device.send_recv({arguments}, out=result)"
    theirs = [f"comm.Sendrecv({_sent(row)}, {right}, 0, result, {left})"]
    if row.variant == "fresh":
        ours, theirs = f"result = device.send_recv({arguments})", [_ALLOCATE, *theirs]
    if row.sample in OBJECTS:
        theirs = [f"result = comm.sendrecv(x, {right}, source={left})"]
    elif row.is_in_place:
        theirs = [f"comm.Sendrecv_replace(result, {right}, 0, {left})"]
    elif row.sample == "wait":
        ours = f"device.send_recv({arguments}, out=result, wait=False).join()"
        theirs = [f"Waitall([comm.Irecv(result, {left}), comm.Isend(x, {right})])"]
    return {"paradev": [ours], "mpi": theirs}


def _couple(row: Row, rank: int) -> Ways:
    """Each even rank sends to the next, which answers unless the row is that of `send`."""
    peer, is_object = rank ^ 1, row.sample in OBJECTS
    sends = {
        "paradev": [f"device.send(x, {peer})"],
        "mpi": [f"comm.{COUNTERPARTS['send'][is_object]}({_sent(row)}, {peer})"],
    }
    source = "ANY_SOURCE, 0, status" if row.call == "recv_any" else peer
    ours, theirs = f"device.recv({peer}, out=result)", [f"comm.Recv(result, {source})"]
    if row.variant == "fresh":
        ours, theirs = f"result = device.recv({peer})", [_ALLOCATE, *theirs]
    if row.call == "recv_any":
        ours = "source, result = device.recv_any()"
    if is_object:
        theirs = [f"result = comm.recv(None, {source})"]
    receives = {"paradev": [ours], "mpi": theirs}

    first, then = (receives, sends) if rank % 2 else (sends, receives)
    return first if row.call == "send" else {name: first[name] + then[name] for name in first}
