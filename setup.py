"""Builds the C extension where it can. All else is in pyproject.toml."""

import sys
import sysconfig

from setuptools import Extension, setup

NATIVE = Extension(
    "compat_engine.plan._native",
    ["compat_engine/plan/_native.c"],
    extra_compile_args=["-fno-plt"] if sys.platform == "linux" else [],  # a tenth faster
    optional=True,
    py_limited_api=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # which has no stable ABI
    setup()
else:
    setup(ext_modules=[NATIVE], options={"bdist_wheel": {"py_limited_api": "cp310"}})
