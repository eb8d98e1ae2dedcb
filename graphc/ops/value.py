"""`Value`, which `core` defines."""

from graphc.ops.core import Value as Value
