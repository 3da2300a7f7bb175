"""Types of command-line arguments."""

import argparse


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def positive_number(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number below a billion")
    return float(text)
