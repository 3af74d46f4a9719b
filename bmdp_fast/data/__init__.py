"""The immutable values that hold a log, and the operations that every method needs on them.

- `episodes` has `Episodes`, a log of discrete contexts, and the random draws that split one.
- `trajectories` has `Trajectories`, a log of vectors or images.
- `embedded` is the array in which an encoder hands a log to the next step of a pipeline.
- `counts` has `TransitionCounts`, and `edges` counts a log into its sparse arrays.
- `endings` finds the contexts that end every episode, though the log does not say so.
- `labelled` is the base of every value that has context and action ids.
- `forms` gives a logged action back as a member of its environment's space.
- `steps` lays a log out as a row per transition.
- `alignment` translates the codes of one value into those of another, by id.
- `splitting` holds data out, and `copies` tells copied episodes from those that really recur.
- `trimming` has the decoding paper's rule for leaving out the busiest contexts.
"""

__all__ = [
    "alignment",
    "copies",
    "counts",
    "edges",
    "embedded",
    "endings",
    "episodes",
    "forms",
    "labelled",
    "splitting",
    "steps",
    "trajectories",
    "trimming",
]
