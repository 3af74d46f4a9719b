"""Importing the optional dependencies."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which failed to import ({error}). "
            f'In a clone of bmdp_fast, run: pip install ".[{extra}]"'
        ) from error
