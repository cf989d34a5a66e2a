"""What is known about each op, and how a plugin adds one."""

from optimizer.ops import standard  # noqa: F401 (it fills the table)
from optimizer.ops.registry import Op, like, register

__all__ = ["Op", "like", "register"]
