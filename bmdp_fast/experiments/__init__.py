"""Runs methods over many settings and seeds, and compares the results.

`sweep` runs any function over a grid, and resumes from its `journal`. `statistics` makes paired
comparisons over seeds. `reproduce` draws the decoding paper's figures, beside the decoder in
`genie`, which is told all but one label. `agent_study` compares PAMC with per-cell averages in the
`planning_agent`, and `pendulum` does so in a deep Q-network. `rehearsal` runs every job once, to
compile its kernels.
"""

__all__ = ["rehearsal", "reproduce", "sweep"]
