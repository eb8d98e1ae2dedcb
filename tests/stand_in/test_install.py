"""`graphc install` and `graphc devices`, on machines that have a stand-in driver."""

import json
import shlex

import pytest

from tests.helpers import EXAMPLES
from tests.stand_in import machine

pytestmark = pytest.mark.slow


def devices(python, *on, **variables):
    done = machine.run(python, "-m", "graphc", "devices", "--json", on=on, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    return {row["name"]: row for row in found["devices"] + found["software"]}


def site_packages(python):
    (folder,) = python.parent.parent.glob("lib/python*/site-packages")
    return folder


def add_package(python, name, version, files, requires=()):
    """It comes before any of the same name in the outer environment."""
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": "\n".join(lines + [f"Requires-Dist: {x}" for x in requires])
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    for path, text in files.items():
        (site_packages(python) / path).parent.mkdir(parents=True, exist_ok=True)
        (site_packages(python) / path).write_text(text)


@pytest.fixture
def python(tmp_path):
    """A new environment that sees what the install has made, so that a test can spoil that."""
    installed, python = machine.installed_python(), machine.new_environment(tmp_path / "env")
    (site_packages(python) / "installed.pth").write_text(str(site_packages(installed)))
    if (toolkits := installed.parent.parent / "share").exists():
        (tmp_path / "env" / "share").symlink_to(toolkits)
    return python


def bindings(version):
    return {
        "cuda/bindings/__init__.py": f"__version__ = {version!r}",
        "cuda/bindings/driver.py": "",
    }


@pytest.mark.parametrize("release", ["12.0", "12.4", "13.0"])
def test_the_install_suits_every_later_driver_and_a_second_one_does_nothing(release):
    python, on = machine.installed_python(), (release, "t4", "rtx3090", "h100")
    rows = devices(python, *on)
    assert [name for name, row in rows.items() if not row["usable"] or row["remedy"]] == []
    assert {"cuda:2", "nvcc sm_75", "nvcc sm_90a", "PyCUDA", "cuda-bindings"} < rows.keys()
    assert release == "13.0" or rows["nvcc sm_86"]["detail"].startswith("nvcc 12.")
    done = machine.run(python, "-m", "graphc", "install", on=on)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_demo_launches_its_kernels_after_the_install():
    """The stand-in computes nothing, but refuses kernels that it could not load."""
    train = "-m", "graphc", "train", EXAMPLES / "mnist.yaml", "--epochs", 1, "--on", "cuda:0"
    done = machine.run(machine.installed_python(), *train, on=("12.2", "t4"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("version", "problem"), [("12.6.0", "is older than 12.8"), ("13.0.3", "too new for a driver")]
)
def test_the_remedy_for_the_wrong_bindings_mends_them(version, problem, python):
    add_package(python, "cuda-bindings", version, bindings(version))
    rows = devices(python, "12.4", "t4")
    assert problem in rows["cuda-bindings"]["detail"]
    assert not rows["cuda:0"]["usable"]
    command = shlex.split(rows["cuda-bindings"]["remedy"].split("`")[1])
    done = machine.run(*command, on=("12.4", "t4"))
    assert done.returncode == 0, done.stderr
    assert devices(python, "12.4", "t4")["cuda:0"]["usable"]


def test_what_pytorch_has_pinned_is_never_replaced(python):
    add_package(python, "cuda-bindings", "13.0.3", bindings("13.0.3"))
    add_package(
        python, "torch", "2.11.0", {}, ["cuda-bindings<14,>=13.0.3; platform_system=='Linux'"]
    )
    done = machine.run(python, "-m", "graphc", "install", on=("12.4", "t4"))
    assert done.returncode == 2
    assert (
        "torch requires cuda-bindings<14,>=13.0.3: install a CUDA 12 build of torch" in done.stderr
    )
    assert (site_packages(python) / "cuda_bindings-13.0.3.dist-info").exists()


def test_the_nccl_of_a_pytorch_for_another_cuda_is_not_overwritten(python):
    add_package(python, "nvidia-nccl-cu12", "2.27.5", {"nvidia/nccl/lib/libnccl.so.2": "its own"})
    done = machine.run(python, "-m", "graphc", "install", "--nccl", on=("13.0", "t4"))
    assert (done.returncode, done.stderr) == (0, "")
    assert (site_packages(python) / "nvidia/nccl/lib/libnccl.so.2").read_text() == "its own"


@pytest.mark.parametrize(
    ("failure", "problem"),
    [
        ("undefined symbol: cuCtxCreate_v4", "PyCUDA was built for a newer CUDA than the driver's"),
        ("libcurand.so.10: cannot open shared object file", "PyCUDA is broken (libcurand"),
    ],
)
def test_a_pycuda_that_cannot_be_imported_is_named(failure, problem, python):
    files = {"pycuda/__init__.py": "", "pycuda/driver.py": f"raise ImportError({failure!r})"}
    add_package(python, "pycuda", "2026.1", files)
    row = devices(python, "12.4", "t4")["PyCUDA"]
    assert row["detail"].startswith(problem)
    assert row["remedy"].endswith("-m graphc install`")


@pytest.mark.parametrize(
    ("on", "problem", "remedy"),
    [
        (("11.8", "t4"), "needs a driver for CUDA 12.0, and this one is for 11.8", "driver 525"),
        (("12.4",), "found no usable GPU (CUDA_ERROR_NO_DEVICE)", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_no_package_can_mend_is_named_by_both_commands(on, problem, remedy):
    python = machine.installed_python()
    row = devices(python, *on)["cuda"]
    assert problem in row["detail"]
    assert remedy in row["remedy"]
    done = machine.run(python, "-m", "graphc", "install", on=on)
    assert done.returncode == 2
    assert problem in done.stderr
