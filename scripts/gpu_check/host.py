"""The bundle and the GPU."""

from __future__ import annotations

import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_BUNDLE = ROOT / "dist/gpu-bundle.tar.gz"
PROBE_SECONDS = 15

# It runs in a process of its own, since a driver can hang. Only a real driver has cuGetExportTable.
_PROBE = """
import ctypes, sys
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(str(error))
if not hasattr(driver, "cuGetExportTable"):
    sys.exit("the libcuda.so.1 in reach is not NVIDIA's driver")
device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
code = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device)
if code:
    sys.exit(f"the driver gives error {code} for the first device")
print(name.value.decode())
"""


class Unusable(Exception):
    """The check cannot start."""


def gpu_name() -> str:
    try:
        command = [sys.executable, "-c", _PROBE]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        reason = f"the driver gave no answer in {PROBE_SECONDS} s"
    else:
        if done.returncode == 0:
            return done.stdout.strip()
        reason = done.stderr.strip() or f"asking the driver ended with status {done.returncode}"
    raise Unusable(f"there is no usable GPU: {reason}. --rehearse runs the steps without one")


def open_bundle(named: Path | None, scratch: Path) -> Path:
    """The folder that holds build/ and tests/. An archive is unpacked into `scratch`."""
    bundle = named or (ROOT if (ROOT / "build/COMMIT").exists() else DEFAULT_BUNDLE)
    if not bundle.exists():
        raise Unusable(f"there is no bundle at {bundle}. scripts/gpu-bundle builds one, on a machine with a compiler")
    folder = bundle.resolve() if bundle.is_dir() else _unpack(bundle, scratch)
    if not (folder / "build/attnfuzz").exists():
        raise Unusable(f"{bundle} is neither a bundle nor a built checkout: it has no build/attnfuzz")
    return folder


def _unpack(archive: Path, scratch: Path) -> Path:
    try:
        with tarfile.open(archive) as tar:
            if hasattr(tarfile, "data_filter"):  # Older releases lack it.
                tar.extraction_filter = tarfile.data_filter
            tar.extractall(scratch)
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise Unusable(f"cannot unpack {archive}: {str(error).splitlines()[0].rstrip(':')}") from error
    return scratch / "attnfuzz-gpu"


def describe(bundle: Path) -> str:
    stamp = bundle / "build/COMMIT"
    return f"the bundle of commit {stamp.read_text().strip()}" if stamp.exists() else f"the build in {bundle}"
