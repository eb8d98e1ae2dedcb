"""graphc: a graph compiler for neural nets.

`__init__.pyi` lists the public names. Each is imported when it is first used.
"""

import lazy_loader as _lazy_loader

from graphc.runtime import revision as _revision  # noqa: F401 (it notes the time)
from graphc.runtime.ranks import job as _job
from graphc.spellings import no_attribute as _no_attribute

__version__ = "0.1.0"

_load, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("onnx_backend", "testing")]  # for few programs


def __getattr__(name: str) -> object:
    if name not in _names:
        raise _no_attribute("module 'graphc'", name, _names)
    return _load(name)


if _job.seat().size > 1:  # from now on, an exception in one rank must end the whole job
    from graphc.runtime.ranks import group as _group  # noqa: F401
