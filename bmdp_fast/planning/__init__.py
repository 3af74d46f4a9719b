"""Finding the best policy in a model, and the value of a given one there.

`objective` says what is maximised, `bellman` does the dynamic programming, `planner` joins the two,
and `plans` holds the result and its report.

For a model that was fitted to a log, `rewards` and `behaviour` estimate what the log paid and how
it chose, and `fits` gathers these with the dynamics. `support` counts the data behind each action,
and `pessimism` marks an action down where there is little.
"""

__all__ = [
    "behaviour",
    "bellman",
    "fits",
    "objective",
    "pessimism",
    "planner",
    "plans",
    "rewards",
    "support",
]
