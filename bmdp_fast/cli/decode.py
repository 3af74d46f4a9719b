"""Find the latent state of every context in a log."""

import argparse
from typing import Any

from bmdp_fast.cli.cluster import decode_on_cluster
from bmdp_fast.cli.logs import add_log_arguments, read_log_counts
from bmdp_fast.cli.outputs import add_run_arguments

LINGERING: dict[str, bool | str] = {"auto": "auto", "yes": True, "no": False}
MAX_LISTED, SUMMARY_STATES = 12, 8  # More chosen states than the first are shown as the second.


def states_argument(text: str) -> int | str:
    """Parse ``--states``."""
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a positive integer or auto, got {text!r}")
    return text if text == "auto" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    add_log_arguments(parser)
    add = parser.add_argument
    add("--states", metavar="S", type=states_argument, default="auto", help="(default: auto)")
    add("--context-features", metavar="FILE", help="a table of an id and its features")
    add("--method", choices=("auto", "spectral"), default="auto", help="spectral is the paper's")
    add("--max-states", metavar="S", type=int, default=64, help="the most tried (default: 64)")
    add("--lingering", choices=LINGERING, default="auto", help="model repeats of one context")
    add("--effort", type=float, default=1.0, help="scales the search (default: 1)")
    add_run_arguments(parser, "labels.csv")
    add("--save-encoder", metavar="FILE", help="also store what turns vectors into contexts")
    add("--no-check", action="store_true", help="skip the model check, which costs a second fit")
    add("--scheduler", metavar="ADDRESS", help="decode on this Dask cluster, with no model check")


def run(args: argparse.Namespace) -> None:
    """Decode, write the labels and print a summary."""
    import bmdp_fast as bf
    from bmdp_fast.decoding.check import format_scores
    from bmdp_fast.decoding.core import Decoder
    from bmdp_fast.decoding.description import format_states
    from bmdp_fast.io.readers import read_feature_table
    from bmdp_fast.io.writers import write_table

    if args.plot and args.no_check:
        raise ValueError("--plot draws the model check, so leave out --no-check.")
    features = args.context_features
    # Importing scikit-learn takes longer than most fits, and only a stored decoder needs it.
    decoder = (bf.LatentStateDecoder if args.save else Decoder)(
        args.states,
        context_features=features and read_feature_table(features, encoding=args.encoding),
        method=args.method,
        effort=args.effort,
        max_states=args.max_states,
        lingering=LINGERING[args.lingering],
        progress=args.progress,
        random_state=args.seed,
        n_jobs=args.jobs,
    )
    log: Any
    log, sources = (None, None) if args.scheduler else read_log_counts(args)
    encoder = None
    if isinstance(log, bf.Trajectories):
        from bmdp_fast.encoding.temporal import describe_encoder

        if features:
            raise ValueError(f"--context-features needs ids, but {args.log} is read as vectors.")
        encoder = bf.TemporalEncoder(progress=args.progress, random_state=args.seed).fit(log)
        log = encoder.encode(log)
        print(describe_encoder(encoder))
    elif args.save_encoder:
        raise ValueError(f"--save-encoder needs vectors, but {args.log} is read as ids.")
    decoder = decode_on_cluster(decoder, args) if log is None else decoder.fit(log)
    labels, shown = decoder.to_frame(), decoder
    summarised = args.states == "auto" and _n_free(decoder) > MAX_LISTED
    if summarised:
        shown = decoder.coarsen(SUMMARY_STATES)
        labels["group"], labels["group_name"] = shown.labels_, shown.to_frame()["name"]
    if encoder is not None:  # Codes mean nothing alone, so each observation gets a row.
        rows = log.to_frame()[["episode", "step", "context"]]
        if sources is not None:
            rows = sources.join(rows["context"])
        labels = rows.merge(labels.drop(columns="visits"), how="left")
    write_table(labels, args.output)
    if args.save_encoder:
        bf.save(encoder, args.save_encoder)
    if args.save:
        bf.save(decoder, args.save)
    print(_summary(decoder, args))
    if summarised:
        explained = decoder.hierarchy().set_index("n_states").explained[SUMMARY_STATES]
        print(
            f"\nMerged into {SUMMARY_STATES} states (the column 'group' of the file), which keep "
            f"{explained:.0%} of the gain in likelihood:"
        )
    print(f"\n{format_states(shown.describe())}\n", flush=True)
    if args.no_check or log is None:
        return
    try:
        check = decoder.check(log)
    except ValueError as error:
        if args.plot:
            raise
        print(f"No model check: {error}")
        return
    print(format_scores(check))
    if args.plot:
        bf.plotting.decoding_report(decoder, check, args.plot)


def _n_free(decoder: Any) -> int:
    return decoder.n_states_ - len(decoder.counts_.terminal_contexts)


def _summary(decoder: Any, args: argparse.Namespace) -> str:
    from bmdp_fast.decoding.description import describe_certainty

    counts = decoder.counts_
    states = f"States: {_n_free(decoder)}"
    if args.states == "auto":
        capped = _n_free(decoder) == decoder.max_states
        states += " (the most allowed; see --max-states)" if capped else " (chosen)"
    if len(counts.terminal_contexts):
        states += f", and {len(counts.terminal_contexts)} terminal"
    lines = [
        f"Transitions: {counts.n_transitions:,}. Contexts: {counts.n_contexts:,}. "
        f"Actions: {counts.n_actions}.",
        f"{states}. {describe_certainty(decoder)}",
    ]
    if decoder.stay_probabilities_.any():
        visits = decoder.to_frame().visits
        share = decoder.stay_probabilities_ @ visits / visits.sum()
        lines.append(f"Contexts linger: {share:.0%} of steps are repeats. States model the rest.")
    return "\n".join([*lines, f"Wrote {args.output}."])
