"""graphc: a graph compiler for neural nets.

`__init__.pyi` lists the public names. Each is imported when it is first used.
"""

import lazy_loader as _lazy_loader

from graphc.runtime.ranks import job as _job

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in __all__ if name not in ("onnx_backend", "testing")]  # for few programs

if _job.seat().size > 1:  # from now on, an exception in one rank must end the whole job
    from graphc.runtime.ranks import group as _group  # noqa: F401
