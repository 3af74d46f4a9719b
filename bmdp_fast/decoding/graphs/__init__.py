"""The counts as the decoder reads them, and the sweeps that improve labels on them.

`contexts` is what every kind of graph knows of its contexts. `graph` holds the transitions in this
process, and `sharded` leaves them on workers; both have the same methods, so the search need not
know which it has. They share the order of sweeps in `local_search`, and the state of belief
propagation in `beliefs`. `flows` is the arithmetic of the transitions between states, and
`solution` is a labelling with its posteriors and evidence. `endings` counts where episodes ended
outside the terminal contexts, and estimates the chances of that.
"""

__all__ = [
    "beliefs",
    "contexts",
    "endings",
    "flows",
    "graph",
    "local_search",
    "sharded",
    "solution",
]
