"""The built-in ops by family, each with its derivative rules."""
