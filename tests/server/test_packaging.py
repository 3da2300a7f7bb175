"""The ways to install the project, each used from outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from contextlib import suppress
from importlib import resources
from pathlib import Path

import psutil
import pytest

from npu_runtime.serving.installation import Host, Installation
from tests.server.harness import COMMAND, PATIENCE, Server, wait_for

SOURCE = Path(__file__).parents[2]
CHAT = {"messages": json.dumps([{"role": "user", "content": "the"}]), "max_tokens": 2}


def run(*command):
    subprocess.run(command, check=True)


@pytest.fixture
def environment(tmp_path):
    """Has the dependencies of this one, without the project."""
    venv.create(tmp_path / "environment", symlinks=True)
    (site_packages,) = tmp_path.glob("environment/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "_npu" not in path.name and not path.name.startswith(("npu_runtime", "__pycache__")):
            (site_packages / path.name).symlink_to(path)
    return tmp_path / "environment"


def build_wheel(folder, setting):
    """By way of the sdist, which must hold every source of the kernels."""
    run(sys.executable, "-m", "build", f"--config-setting={setting}", "--outdir", folder, SOURCE)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        packed = {SOURCE / name.partition("/")[2] for name in sdist.getnames()}
    sources = {path for path in (SOURCE / "npu_runtime/platforms/cpu/csrc").rglob("*") if path.is_file()}
    assert sources
    assert sources <= packed
    return next(folder.glob("*.whl"))


def from_a_wheel(folder):
    """With the kernels that this environment has already compiled."""
    library = resources.files("npu_runtime") / "lib" / "libkernels_portable.so"
    return build_wheel(folder, f"cmake.define.NPU_BUILT_KERNELS={Path(str(library)).parent}")


def from_a_compiled_wheel(folder):
    """Without optimisation, which takes most of the time."""
    return build_wheel(folder, "cmake.build-type=Debug")


def from_git(folder):
    """A repository of its own, since the checkout may have changes that are not committed, or no history."""
    shutil.copytree(SOURCE, folder, ignore=shutil.ignore_patterns(".git", ".venv*", "build"))
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        run(*git, *arguments)
    return f"git+{folder.as_uri()}"


def kernel_folders(processes):
    paths = (region.path for process in processes for region in process.memory_maps())
    return {Path(path).parents[2] for path in paths if "libkernels" in path}


@pytest.mark.parametrize(
    "requirement",
    [
        from_a_wheel,
        *(pytest.param(each, marks=pytest.mark.full) for each in (from_a_compiled_wheel, from_git)),
    ],
)
def test_an_installed_package_serves(tiny, environment, tmp_path, requirement):
    run(environment / "bin/python", "-m", "pip", "install", "--no-deps", requirement(tmp_path / "source"))
    with Server(tiny(), command=environment / "bin" / "triton-npu").wait_until_ready() as server:
        assert server.generate(CHAT, "chat")[0] == 200
        assert kernel_folders(server.descendants()) == set(environment.glob("lib/*/site-packages"))


@pytest.mark.full
def test_cmake_lays_out_a_backend_for_a_triton_started_by_hand(tiny, environment, tmp_path):
    prefix, triton = tmp_path / "tritonserver", Installation(Host.inspect())
    triton.write_backends(prefix / "backends")
    shutil.rmtree(prefix / "backends" / "npu")
    run("cmake", "-S", SOURCE, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build", "--parallel", "2")
    run("cmake", "--install", tmp_path / "build", "--prefix", prefix)
    (tmp_path / "model.json").write_text(json.dumps({"model": str(tiny()), "tensor_parallel_size": 2}))
    run(COMMAND, "init", tmp_path / "models", tmp_path / "model.json")

    by_hand = [
        triton.executable,
        f"--model-repository={tmp_path / 'models'}",
        f"--backend-directory={prefix / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={tmp_path.name}",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
    ]
    variables = triton.environment()
    variables["PATH"] = f"{environment / 'bin'}:{variables['PATH']}"
    with Server(launcher=by_hand, variables=variables) as server:

        def answers():
            assert server.process.poll() is None
            with suppress(OSError):
                return server.generate(CHAT, "chat")[0] == 200

        wait_for(answers)
        processes = server.descendants()
        assert kernel_folders(processes) == {prefix / "backends" / "npu"}
    assert not psutil.wait_procs(processes, PATIENCE)[1]


def test_init_names_a_folder_by_its_whole_path_and_overwrites_nothing(tiny, tmp_path):
    def init():
        command = [COMMAND, "init", tmp_path / "my models", tiny().name]
        return subprocess.run(command, cwd=tiny().parent, capture_output=True, text=True)

    assert "--model-repository" in init().stdout
    assert json.loads((tmp_path / "my models/llm/1/model.json").read_text()) == {"model": str(tiny())}
    assert "is not empty" in init().stderr
