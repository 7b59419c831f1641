"""Builds the kernel. The rest of the package is described in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "zshard.engine.kernel._compiled",
    sources=sorted(glob("zshard/engine/kernel/*.c")),
    depends=["zshard/engine/kernel/kernel.h"],
    extra_compile_args=["-std=gnu11", "-O3"],
    py_limited_api=True,
    optional=True,  # with no compiler, the NumPy executor runs
)
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()  # a free-threaded Python lacks this stable ABI, so the NumPy executor runs
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
