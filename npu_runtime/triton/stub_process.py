"""Triton starts Python isolated from the environment. Vendor libraries rely on two things that it drops."""

import locale
import os
import sys


def restore_environment() -> None:
    # In the C locale, libraries fail on their own UTF-8 files.
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    # A toolkit's set_env.sh adds its compiler's modules this way.
    sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
