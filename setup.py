"""Compiles the replay engine and the sampler's tick: each module that has a .pxd beside it."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# FALLOW_CHECK_BOUNDS=1 builds an engine that reports any index outside its array.
CHECK_BOUNDS = os.environ.get("FALLOW_CHECK_BOUNDS") == "1"
FLAGS = ["-O3", "-g0", "-fno-wrapv"]

extensions = [
    Extension(".".join(pxd.with_suffix("").parts[1:]), [str(pxd.with_suffix(".py"))], extra_compile_args=FLAGS)
    for pxd in sorted(Path("src/fallow").rglob("*.pxd"))
    if pxd.stem != "__init__"
]
setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/checked" if CHECK_BOUNDS else "build/cython",
        include_path=["src"],
        compiler_directives={
            "language_level": 3,
            # C types come from the .pxd files; the annotations are for mypy.
            "annotation_typing": False,
            "infer_types": True,
            "boundscheck": CHECK_BOUNDS,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
    options={"build_ext": {"parallel": min(4, os.cpu_count() or 1)}},
)
