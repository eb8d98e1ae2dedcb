"""`Builder`, which `core` defines."""

from graphc.ops.core import Builder as Builder
