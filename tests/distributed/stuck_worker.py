"""A worker whose device seems to hang in its second step. Its heartbeat goes on."""

import sys
import threading

from npu_runtime.cli.main import main
from npu_runtime.runner.runner import Runner

launch = Runner.launch


def launch_only_once(runner, batch, depth):
    if runner.eager_steps or runner.replayed_steps:
        print("stuck", flush=True)
        threading.Event().wait()
    launch(runner, batch, depth)


Runner.launch = launch_only_once
sys.exit(main())
