"""A machine with a stand-in driver, and the Python environment that `graphc install` makes on it.

python -m tests.stand_in.machine 12.4 t4 rtx3090 -- COMMAND    runs a command on such a machine
"""

import functools
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

from graphc.runtime import toolchain
from graphc.runtime.cuda import nvcc
from graphc.runtime.cuda.machine import Release
from tests.helpers import ROOT

HOME = ROOT / "build" / "stand-in"  # kept, since PyCUDA takes minutes to build
SOURCE = Path(__file__).with_name("libcuda.cpp")
# Capability, multiprocessors, a block's shared KiB, whether there is a watchdog, and the model.
CARDS = {
    "p100": "60,56,48,0,Tesla P100-PCIE-16GB",
    "t4": "75,40,64,0,Tesla T4",
    "a100": "80,108,163,0,NVIDIA A100-SXM4-40GB",
    "rtx3090": "86,82,99,0,NVIDIA GeForce RTX 3090",
    "desktop": "89,128,99,1,NVIDIA GeForce RTX 4090",
    "h100": "90,132,227,0,NVIDIA H100 80GB HBM3",
    "rtx5090": "120,170,99,0,NVIDIA GeForce RTX 5090",
}


def _locked():
    HOME.mkdir(parents=True, exist_ok=True)
    return FileLock(HOME / "lock", is_singleton=True)


def _declared(release):
    """The functions of cuda.h, all of which PyCUDA may be linked to."""
    compiler = nvcc.installed()[0].path
    headers = "--pre-include=cuda.h", "--pre-include=cudaProfiler.h"
    text = toolchain.run(compiler, "-E", "-x", "c++", "-Xcompiler=-dD", *headers, os.devnull)
    names = set(re.findall(r"\bcu[A-Z]\w+", text)) | {"cuCtxCreate_v2", "cuProfilerInitialize"}
    return names - {"cuCtxCreate_v4"} if release < (12, 5) else names


def driver_folder(release):
    """It holds libcuda.so.1. What libcuda.cpp leaves out answers that it is not supported."""
    release = Release(*map(int, release.split(".")))
    library = HOME / f"driver-{release}" / "libcuda.so.1"
    with _locked():
        if not library.exists() or library.stat().st_mtime < SOURCE.stat().st_mtime:
            library.parent.mkdir(exist_ok=True)
            own = set(re.findall(r"\((cu\w+),", SOURCE.read_text()))
            rest = _declared(release) - own - {x.removesuffix("_v2") for x in own}
            rest -= {f"{x}_v2" for x in own}
            stubs = library.with_name("rest.cpp")
            stubs.write_text("".join(f'extern "C" int {x}() {{ return 801; }}\n' for x in rest))
            number = 1000 * release.major + 10 * release.minor
            flags = "-std=c++17", "-shared", "-fPIC", f"-DRELEASE={number}", "-Wl,-z,nodelete"
            named = "-Wl,-soname,libcuda.so.1", "-ldl", "-o", library
            toolchain.run(toolchain.host_compiler(), *flags, SOURCE, stubs, *named)
    return library.parent


def variables(release, *cards):
    return os.environ | {
        "LD_LIBRARY_PATH": str(driver_folder(release)),
        "STAND_IN_CARDS": "".join(f"{CARDS[card]};" for card in cards),
    }


def new_environment(folder):
    """Its Python sees the packages of this one, and installs its own beside them."""
    venv.create(folder, symlinks=True)
    (own,) = Path(folder).glob("lib/python*/site-packages")
    (own / "outer.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    return Path(folder, "bin", "python")


def run(python, *arguments, on, **more):
    """Python, on a machine of this driver and these cards."""
    command, env = [python, *map(str, arguments)], variables(*on) | more
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=1200)


@functools.cache
def installed_python():
    """After an install for the oldest driver, which therefore suits every later one."""
    with _locked():
        python = new_environment(HOME / f"python-{sysconfig.get_python_version()}")
        done = run(python, "-m", "graphc", "install", on=("12.0", "t4", "h100"))
    assert done.returncode == 0, done.stderr
    return python


@functools.cache
def cuda_12_nvcc():
    script = "from graphc.runtime.cuda import nvcc; print(nvcc.choose('sm_90a', nvcc.OLDEST).path)"
    return run(installed_python(), "-c", script, on=("12.0", "h100")).stdout.strip()


if __name__ == "__main__":
    end = sys.argv.index("--")
    os.execvpe(sys.argv[end + 1], sys.argv[end + 1 :], variables(*sys.argv[1:end]))
