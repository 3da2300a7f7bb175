import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.server.harness import Server


@pytest.mark.full
def test_a_wheel_built_from_the_sdist_serves_from_any_folder(tiny, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", tmp_path, Path(__file__).parents[2]], check=True
    )
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")],
        check=True,
    )
    # The dependencies come from this environment, without the hook of its editable install.
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    with Server(tiny(), command=environment / "bin" / "triton-npu").wait_until_ready() as server:
        assert server.generate({"text_input": "the"})[0] == 200
        libraries = {
            region.path for region in server.descendants()[1].memory_maps() if "libkernels" in region.path
        }
        assert {Path(path).parents[2] for path in libraries} == {site_packages}
