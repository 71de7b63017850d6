"""Compiles the model's runtime, and kernels against it, with g++ and a disk cache."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
CACHE = Path(os.environ.get("DIST_GEMM_MODEL_CACHE", HERE / "__pycache__" / "libraries"))

COMMON = ["-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
COMMON += ["-fno-stack-protector", "-fcf-protection=none", "-w"]
RUNTIME = ["-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-march=native"]
RUNTIME += ["-fno-semantic-interposition"]
# The instrumentation calls the runtime's own hooks: ThreadSanitizer is never linked.
KERNEL = [
    "-Og",
    "-gdwarf-4",
    "-g1",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
]
KERNEL += ["-fno-exceptions", "-nostdinc", "-fvisibility-inlines-hidden"]
if os.environ.get("DIST_GEMM_MODEL_CALLERS") == "1":
    KERNEL.append("-DDG_NAME_CALLERS")
_WITHOUT_LIBSTDCXX = "-nodefaultlibs", "-lm", "-lc", "-lgcc"  # reading it is half of a link


class CompileError(Exception):
    pass


def _gxx(*arguments, text=""):
    done = subprocess.run(["g++", *map(str, arguments)], input=text, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _build(name, text, flags, csrc, libraries=()):
    flags = [*COMMON, *flags, f"-I{HERE / 'include'}", f"-I{csrc}", "-x", "c++"]
    # The preprocessed text holds all that the library depends on, line numbers included.
    key = _gxx(*flags, "-E", "-dD", "-fno-working-directory", "-", text=text).replace(str(csrc), "")
    path = CACHE / f"{name}-{_digest(key, flags[:-3], libraries)}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            unlinked, linked = Path(scratch, "unlinked.o"), Path(scratch, "linked.so")
            _gxx(*flags, "-c", "-", "-o", unlinked, text=text)
            _gxx("-shared", "-Wl,-z,now,-z,defs,-Bsymbolic", unlinked, *libraries, "-o", linked)
            linked.replace(path)
    return path


@functools.cache
def runtime_library():
    text = "".join(f'#include "{path}"\n' for path in sorted((HERE / "runtime").glob("*.cpp")))
    return _build("runtime", text, RUNTIME, CSRC)


@functools.cache
def kernel_library(name, text, csrc=CSRC):
    """`text` defines the kernel `name`, whose one parameter has the type `Arguments`."""
    return _build(name, text, KERNEL, csrc, (runtime_library(), *_WITHOUT_LIBSTDCXX))
