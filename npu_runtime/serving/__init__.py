"""Runs the embedded Triton for `serve`: installs it, supervises it, and guards its ports."""
