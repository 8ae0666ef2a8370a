"""Builds the C extensions where it can. All else is in pyproject.toml."""

import sys
import sysconfig

from setuptools import Extension, setup

# The first two vectorise loops, with no threads. The last makes a plan a tenth faster.
FLAGS = ["-O3", "-fopenmp-simd", "-fno-plt"] if sys.platform == "linux" else []
EXTENSIONS = [
    Extension(name, [f"{name.replace('.', '/')}.c"], extra_compile_args=FLAGS, optional=True)
    for name in ("compat_engine.plan._native", "compat._tools.verify.recording._sums")
]

# The C code counts on the GIL to keep other threads from a dict that it goes through.
setup(ext_modules=[] if sysconfig.get_config_var("Py_GIL_DISABLED") else EXTENSIONS)
