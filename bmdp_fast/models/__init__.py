"""Block and tabular MDPs: simulation, planning and instance generators."""
