"""The flight recorder, traces, and the report that is made from a trace."""
