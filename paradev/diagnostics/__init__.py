"""The flight recorder, traces, and the report that is made from a trace.

Every rank writes its ops into a `recorder`. After a failure, `flight` puts the last ones into
words. While a trace is on, `tracing` ships them all to a `timeline`, which writes a `trace_file`.
The supervisor uses all but `tracing` and `report`, so the others import no numpy.
"""
