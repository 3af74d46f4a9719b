"""The base of logs, counts and models: contexts and actions with ids."""

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast._support.frozen import Frozen
from bmdp_fast.tables.ids import terminal_codes


class Labelled(Frozen):
    """A value whose arrays are indexed by positions in sorted ids."""

    context_ids: Array
    action_ids: Array
    terminal_contexts: Array

    @property
    def n_contexts(self) -> int:
        """Number of context ids, the decoding paper's n."""
        return len(self.context_ids)

    @property
    def n_actions(self) -> int:
        """Number of action ids, the decoding paper's A."""
        return len(self.action_ids)


def terminals_of(value: Labelled) -> Ints:
    """Return the sorted codes of the terminal contexts."""
    return terminal_codes(value.context_ids, value.terminal_contexts)
