"""Turns an exception from compiling or launching a kernel into one line: its cause, and the cure if one is known."""


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
