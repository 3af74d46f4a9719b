"""Progress bars that cost nothing when they are off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    shown: bool, description: str, *, total: int | None = None, unit: str = "step"
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar on standard error by so many units."""
    if not shown:
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=total, unit=f" {unit}") as bar:
        yield bar.update
