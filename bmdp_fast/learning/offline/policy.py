"""`learn_policy`: checking its arguments, and passing the log to the learner for its kind."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from bmdp_fast._support.arguments import check_choice, check_integer, check_number
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.copies import fingerprint
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.trajectories import Trajectories, steps_only
from bmdp_fast.encoding.temporal import TemporalEncoder, describe_encoder
from bmdp_fast.evaluation.estimates import check_log, with_endings
from bmdp_fast.learning.offline.availability import as_mask, ask
from bmdp_fast.learning.offline.features import learn_on_features
from bmdp_fast.learning.offline.ids import Settings, learn_on_ids
from bmdp_fast.learning.offline.learned import LearnedPolicy, revised_policy, with_encoder
from bmdp_fast.planning.fits import Task
from bmdp_fast.planning.objective import check_available, log_criterion
from bmdp_fast.planning.pessimism import Caution
from bmdp_fast.planning.plans import with_source


@single_threaded()
def learn_policy(
    episodes: Episodes | Trajectories | pd.DataFrame,
    *,
    encoder: TemporalEncoder | None = None,
    n_states: int | str = "auto",
    model: str = "auto",
    horizon: int | None = None,
    discount: float | None = None,
    available: Any = None,
    pessimism: float = 1.0,
    min_count: int = 1,
    penalty: float = 0.0,
    test_size: float = 0.2,
    progress: bool = False,
    random_state: Seed = None,
    n_jobs: int | None = 1,
) -> LearnedPolicy:
    """Learn a policy from logged episodes, in which only some rewards need be revealed.

    A few candidates are learned, of which one is a clone of the logged behaviour. Each is learned
    again without each fold of the episodes and valued on that fold, and the one whose gain is best
    supported is returned. On ids the others are plans in a `SmoothedMDP` of the decoded states,
    with each action marked down by how little is known of it. On features they are cautious fitted
    values and, where they suit, a plan on the exact rows or on an encoder's codes.

    Parameters
    ----------
    episodes : Episodes, Trajectories or DataFrame
        With actions and rewards. A NaN reward was not revealed.
    encoder : TemporalEncoder, optional
        For `Trajectories`, in place of the default. A plan on its codes is then always a candidate.
        A copy is fitted, unless it is fitted already.
    n_states : int or "auto"
    model : {"auto", "block"}
        "block" plans in the decoded blocks alone, with no pessimism, whether or not they hold.
    horizon, discount : optional
        As in `plan`. With neither, the whole return counts if every episode ends for good. The
        discount is 0.999 if some do, and otherwise looks as far ahead as the mean episode is long.
    available : function, boolean array or DataFrame, optional
        Whether each action may be taken. A function gets a batch as the log was given, and returns
        flags [row, action] in the order of the sorted actions, or a frame with a column for each.
        An array or a frame has a row for each context, so for features it needs a fitted `encoder`.
    pessimism : float
        The standard errors by which each action's value is lowered. On features it also scales
        the price of leaving the behaviour.
    min_count, penalty
        As in `plan`. By default an action is barred where the log has no sample of it.
    test_size : float in [0, 1)
        The share of the episodes in each fold that checks the policy. That is learned from
        all of them, except that "block" keeps one fold back. 0 checks nothing.
    progress : bool
    random_state : int, Generator, RandomState or None
    n_jobs : int
        Threads. The result does not depend on it.

    Returns
    -------
    LearnedPolicy

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> model = bf.generators.symmetric_mdp(100, random_state=0)
    >>> log = model.simulate(500, 21, random_state=0)
    >>> log = log.with_rewards(model.decoding[log.transitions()[0]])  # State 1 pays.
    >>> result = learn_policy(log, random_state=0)
    >>> bool((result.plan.policy == 1 - model.decoding).all()), result.plan.doubts
    (True, [])
    """
    check_choice("model", model, ("auto", "block"))
    caution = Caution(
        check_number("pessimism", pessimism, 0),
        check_integer("min_count", min_count, at_least=0),
        check_number("penalty", penalty, 0),
    )
    test_size = check_number("test_size", test_size, 0, 1, ends="[)")
    settings = Settings(n_states, model, caution, test_size, progress, n_jobs)
    log, rng = check_log(episodes, "episodes"), as_generator(random_state)
    if not isinstance(encoder, TemporalEncoder | None):
        raise TypeError(f"encoder must be a TemporalEncoder, got {type(encoder).__name__}.")
    if isinstance(log, Episodes):
        if encoder is not None:
            raise TypeError(f"encoder needs Trajectories, got {type(episodes).__name__}.")
        closed, note = with_endings(log)
        learned = _on_contexts(closed, horizon, discount, available, settings, rng)
        learned = revised_policy(learned, summary=f"{learned.summary}\n{note}".rstrip())
    else:
        learned = _on_observations(log, encoder, horizon, discount, available, settings, rng)
    form = (log if isinstance(log, Episodes) else steps_only(log)).action_form
    return revised_policy(
        learned, action_form=form, plan=with_source(learned.plan, fingerprint(log))
    )


def _on_contexts(
    log: Episodes,
    horizon: int | None,
    discount: float | None,
    available: Any,
    settings: Settings,
    rng: np.random.Generator,
) -> LearnedPolicy:
    function = available if callable(available) else None
    if function is not None:
        available = ask(function, log.context_ids, log.action_ids)
    task = Task(*log_criterion(log, horizon, discount), check_available(log, available))
    mask = None if available is None or function else as_mask(available, log)
    learned = learn_on_ids(log, task, settings, rng)
    return (
        revised_policy(learned, _mask=mask)
        if function is None
        else learned.with_available(function)
    )


def _on_observations(
    log: Trajectories,
    encoder: TemporalEncoder | None,
    horizon: int | None,
    discount: float | None,
    available: Any,
    settings: Settings,
    rng: np.random.Generator,
) -> LearnedPolicy:
    criterion = log_criterion(steps_only(log), horizon, discount)
    if settings.n_states != "auto":
        check_integer("n_states", settings.n_states)
    fitted, in_blocks = hasattr(encoder, "centers_"), settings.model == "block"
    if callable(available) and in_blocks:
        raise ValueError('model="block" plans on codes, so available must be a mask of them.')
    if not (available is None or callable(available) or fitted):
        raise ValueError(
            "available is by context, so it needs an encoder that is fitted already. Or make it a "
            "function of the observations."
        )
    if not fitted and (encoder is not None or in_blocks):
        encoder = TemporalEncoder(progress=settings.progress) if encoder is None else clone(encoder)
        if encoder.random_state is None:
            encoder.set_params(random_state=draw_seed(rng))
        encoder.fit(log)
    if encoder is None or not in_blocks:
        return learn_on_features(log, encoder, criterion, available, settings, rng)
    coded = check_log(encoder.encode(log), "episodes")
    learned = _on_contexts(coded, *criterion, available, settings, rng)
    return with_encoder(learned, encoder, describe_encoder(encoder))
