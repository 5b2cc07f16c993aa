"""Builds the C core. All else is in pyproject.toml."""

import hashlib
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("jaxlm_data/core").glob("[!.]*.[ch]"))
digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

core = Extension(
    "_jaxlm_data_core",
    sources=[str(path) for path in files if path.suffix == ".c"],
    libraries=["m"],
    py_limited_api=True,
    # jaxlm_data/core/__init__.py compares the digest, to notice a stale build.
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("SOURCES_DIGEST", f"sha256_{digest}")],
    # A fused multiply-add would change the picks of Megatron's blend.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
)
options = {"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"force": True}}
setup(ext_modules=[core], options=options)
