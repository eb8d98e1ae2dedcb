"""The templates and headers that ship with graphc."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphc.codegen import spelling
from graphc.errors import Error

if TYPE_CHECKING:
    import jinja2

PACKAGE = Path(__file__).parent.parent
# Inside the package once it is installed, and beside it in a checkout.
DIRECTORY = (PACKAGE if (PACKAGE / "templates").is_dir() else PACKAGE.parent) / "templates"
INCLUDE_PATH = DIRECTORY / "include", DIRECTORY  # for "graphc.cuh", and for "gemm/fma.cuh"
EMULATOR = DIRECTORY / "emulator"


def render(template: str, /, **variables: Any) -> str:
    return _environment().get_template(template).render(variables)


def render_text(text: str, variables: Mapping[str, Any]) -> str:
    """A template of the user's."""
    import jinja2

    try:
        return _environment().from_string(text).render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise Error(f"in line {error.lineno} of the template: {error.message}") from None
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise Error(f"in the template: {error}") from None


def headers() -> dict[str, Path]:
    """The CUDA headers, by the names that include them."""
    paths = sorted(DIRECTORY.glob("*/*.cuh"))
    return {str(path.relative_to(DIRECTORY)).removeprefix("include/"): path for path in paths}


@functools.cache
def digest() -> str:
    """A hash that changes whenever a header does, the emulator's included."""
    files = *headers().values(), *sorted(EMULATOR.glob("*.h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2  # `cpu` renders nothing, and need not wait for it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DIRECTORY),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # folding constants takes longer than it ever saves
    )
    environment.filters["kind"] = lambda statement: type(statement).__name__
    environment.filters["register_type"] = spelling.register_type
    environment.filters["storage_type"] = spelling.storage_type
    return environment
