"""Graphs: traced from Python, rewritten by passes, and run as one op.

Each module imports only those that stand before it here.

- `ir`: nodes, as plain data.
- `passes`: rewrites of nodes.
- `tracing/`: from Python code to nodes.
- `runtime/`: from nodes to results, on one rank.
- `export`: nodes as protobuf.
- `compiled`: nodes as one differentiable op, and the cache of a function's traces.
- `graph`, `function`: the public classes.
"""
