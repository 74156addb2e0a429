"""Checks of the system software that the GPU path requires and pip does not install."""

import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from livesub.errors import LivesubError, convert_os_error


def get_driver_cuda_version() -> tuple[int, int] | None:
    """Return the latest CUDA version that the NVIDIA driver supports, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if status or not version.value else (version.value // 1000, version.value % 1000 // 10)


def check_driver(driver_cuda: tuple[int, int], torch_cuda: str | None) -> str:
    """Compare major versions only: CUDA's minor versions are compatible."""
    summary = "supports CUDA {}.{}".format(*driver_cuda)
    if not torch_cuda:
        return f"{summary}; unused, as torch is built without CUDA"
    if driver_cuda[0] < int(torch_cuda.partition(".")[0]):
        raise LivesubError(f"{summary}, but torch is built for {torch_cuda}: upgrade the driver, or set --device cpu")
    return f"{summary}; torch is built for {torch_cuda}"


def check_c_compiler() -> str:
    """Build an empty extension module with the compiler and the headers that Triton uses for its launchers."""
    if not (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise LivesubError("Triton requires a C compiler: install gcc or clang, or set CC")
    # Debian's default scheme, posix_local, names a directory without Python.h.
    include_directory = sysconfig.get_path("include", "posix_prefix")
    with tempfile.TemporaryDirectory() as directory:
        (source := Path(directory, "probe.c")).write_text("#include <Python.h>\n")
        options = ["-shared", "-fPIC", f"-I{include_directory}", "-o", str(source.with_suffix(".so"))]
        with convert_os_error(f"cannot run the C compiler {compiler}"):
            result = subprocess.run([compiler, source, *options], capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.partition("\n")[0] or f"exit status {result.returncode}"
        raise LivesubError(f"{compiler} cannot build a Python extension, which Triton requires: {cause}")
    return f"{compiler} builds Python extensions"
