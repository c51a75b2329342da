"""Progress goes to standard error, so that standard output holds only results."""

import sys


def say(text: str) -> None:
    print(f"{text}...", file=sys.stderr, flush=True)
