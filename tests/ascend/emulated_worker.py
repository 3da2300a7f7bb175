"""A worker on an emulated chip: CHIP HOST:PORT. Under one torchrun, each stands for a host of its own."""

import os
import sys

from npu_runtime.cli.main import main
from npu_runtime.platforms.registry import PLATFORMS
from tests.ascend.emulated_npu import EmulatedNpu

PLATFORMS["emulated"] = EmulatedNpu(sys.argv[1]).start
os.environ["LOCAL_WORLD_SIZE"] = "1"
sys.argv[1] = "worker"
sys.exit(main())
