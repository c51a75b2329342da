"""What the tests' child processes start with."""

import os


def without_interpreter(**variables):
    """This process's environment, with these variables, and with Triton's interpreter off."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
