"""Reverse and forward differentiation. The engines know no op: each op carries its own rules."""
