"""Decoding on the Dask cluster that ``--scheduler`` names."""

import argparse
from typing import TYPE_CHECKING

from bmdp_fast.cli.logs import log_options

if TYPE_CHECKING:
    from bmdp_fast.decoding.core import Decoder


def decode_on_cluster(wanted: "Decoder", args: argparse.Namespace) -> "Decoder":
    """Return a decoder fitted on the cluster, with the parameters of the unfitted `wanted`."""
    from bmdp_fast._support.extras import require
    from bmdp_fast.integrations.dask import decode

    options = log_options(args)
    refused = {
        "--plot": args.plot,
        "--context-features": args.context_features,
        "--method spectral": wanted.method == "spectral",
        "--lingering yes": wanted.lingering is True,
        "--lag": options.pop("lag") != 1,
    }
    for option, given in refused.items():
        if given:
            raise ValueError(f"{option} needs the log in one process, so leave out --scheduler.")
    with require("distributed", "dask").Client(args.scheduler):
        return decode(
            args.log,
            wanted.n_states,
            effort=wanted.effort,
            max_states=wanted.max_states,
            progress=wanted.progress,
            random_state=wanted.random_state,
            **options,
        )
