"""Builds the native extensions. Everything else is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "paradev.native._native",
            sources=sorted(glob("paradev/native/*.c")),
            depends=sorted(glob("paradev/native/*.h")),
            include_dirs=[numpy.get_include()],
            # Without contraction, every processor rounds each sum the same way.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fvisibility=hidden"],
        ),
        Extension(
            "paradev.native._scans",
            sources=sorted(glob("paradev/native/scans/*.c")),
            include_dirs=[numpy.get_include()],
            extra_compile_args=["-O3", "-fvisibility=hidden"],
        ),
    ]
)
