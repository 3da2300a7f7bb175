import sys

from npu_runtime.cli.main import main

sys.exit(main())
