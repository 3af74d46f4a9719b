"""What every layer shares. Nothing here knows of episodes or models, and all of it is open to use.

- `arguments` checks arguments, with errors that name the cause.
- `seeds` turns a ``random_state`` into a generator.
- `threads` spreads kernels over threads, and holds BLAS and OpenMP to one.
- `progress` shows progress bars.
- `frozen` is the base of values that never change.
- `atomic` replaces a file all at once.
- `stamps` tells the files that a command wrote from a user's own.
- `extras` imports an optional dependency, or says how to install it.
- `notebook` shows results in a notebook.
- `warnings` has the warnings that users may want to filter.
"""

__all__ = [
    "arguments",
    "atomic",
    "extras",
    "frozen",
    "notebook",
    "progress",
    "seeds",
    "stamps",
    "threads",
    "warnings",
]
