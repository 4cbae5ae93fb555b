"""The timing code is part of the package, since `paradev bench` uses it too."""

from paradev.cli.programs.timing import WORLD, contest, report, size_name

__all__ = ["WORLD", "contest", "report", "size_name"]
