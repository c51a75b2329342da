"""Triton's interpreter, less the work that changes no result. That work is most of its time."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It works out an overflow check for each integer sum and product, and drops it unless `debug` is on.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_the_language_once_a_launch()
    _remember_numpy_types()
    _remember_tensor_shapes()


def _patch_the_language_once_a_launch():
    """Every call of a device function searches the language for builtins that the launch has already replaced."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if (module := function.__module__) not in patched:
            patched.add(module)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_numpy_types():
    """Every lookup builds the whole table."""
    look_up = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: look_up(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _remember_tensor_shapes():
    """Every value builds a typed tuple for its shape."""
    initialise, by_type = tl.tensor.__init__, {}

    def initialise_from_memory(self, handle, type):
        if type.name not in by_type:
            initialise(self, None, type)
            by_type[type.name] = dict(vars(self))
        vars(self).update(by_type[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = initialise_from_memory
