"""The kernel, if `pip install` was able to build it."""

try:
    from zshard.engine.kernel import _compiled as kernel
except ImportError:
    is_built = False
else:
    is_built = True

__all__ = ["executor_name", "is_built", "kernel"]


def executor_name() -> str:
    return f"compiled kernel, {kernel.instructions()}" if is_built else "NumPy executor"
