"""The decoder as a scikit-learn estimator."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.notebook import ShowsItsFit
from bmdp_fast.decoding.core import Decoder
from bmdp_fast.decoding.description import describe_fit


class LatentStateDecoder(Decoder, ShowsItsFit, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Recover the latent state behind each context, and estimate the Block MDP.

    Parameters
    ----------
    n_states : int or "auto"
        The number of states, not counting terminal ones. "auto" keeps the number with the most
        evidence.
    context_features : array or DataFrame, optional
        A frame with a row for each id, or an array whose row i belongs to id i. A frame may have
        columns of text, and missing values. States are then found even where ids hardly recur, and
        an id that has features needs no transition.
    method : {"auto", "spectral"}
        "auto" maximises the likelihood and refines it by belief propagation. "spectral" is the
        decoding paper's Algorithms 1 and 2.
    effort : float
        Multiplies the number of proposals in a row that may fail before "auto" stops.
    max_states : int
        The most that ``n_states="auto"`` returns. It warns on reaching them.
    lingering : "auto" or bool
        Give each context a chance of staying put, and decode the states from the other transitions.
        "auto" does so if contexts repeat clearly more than their states explain, unless `n_states`
        is given and is too few for the data, or the method is "spectral".
    memory_limit : float
        Bytes for each optional stage. Belief propagation or the spectral start is skipped if it
        would need more, and the posteriors then take the other contexts' labels as true.
    split_samples : bool
        Decode on half of the data and estimate p and q on the other half, as the paper's proofs do.
    svd_solver : {"auto", "arpack", "propack"}
        The solver tried first.
    progress : bool
        Show a count of sweeps on standard error.
    random_state : int, Generator, RandomState or None
    n_jobs : int
        The most threads; a small log gets one. The result does not depend on it.

    Attributes
    ----------
    contexts_ : (n,) array
        The ids of the log and of `context_features`, sorted.
    labels_ : (n,) array
        The state of each context, or -1 for one with no transition and no features. After a cold
        fit, states are numbered by falling visits, with terminal ones last.
    state_names_ : (n_states,) array
        Made of each state's typical contexts or features, unless set by `rename_states`.
    posteriors_ : (n, n_states) float32 array
        They allow for the other groupings of the contexts that fit about as well.
    expected_error_ : float
        Mean of one minus the largest posterior, over the contexts in a transition. With
        ``n_states="auto"`` it also allows for the other numbers of states that the data support.
    n_groupings_ : int
        The groupings whose posteriors were averaged. It is 1 where the data show only one.
    n_copies_ : int
        Episodes that were left out, as copies that chance cannot explain.
    n_states_ : int
        Terminal states included.
    has_structure_ : bool
        Whether the states beat a single one. If not, a `NoStructureWarning` is issued and the
        posteriors are flat.
    model_ : BlockMDP
        A context that stays put counts as staying in its state. Its episodes end as the log's do.
    dead_ends_ : array
        Ids of the contexts that end every episode, though the log did not say so. With
        n_states="auto", up to eight are made terminal. Otherwise reaching one is among the
        `endings` of `model_`.
    stay_probabilities_ : (n,) array
        Each context's chance of staying put. They are zero unless lingering is modelled.
    counts_ : TransitionCounts
        All the data seen, less the copies. A fit on a cluster keeps only their ids and totals.
    selection_ : DataFrame
        For each `n_states` tried, the `log_likelihood` per transition and the `evidence` in nats,
        both above those of one state.
    converged_, n_iter_ : bool, int
        Whether the last stage of the search converged, and its number of sweeps.

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> model = bf.generators.dirichlet_mdp(300, 4, 3, random_state=0)
    >>> episodes = model.simulate(1000, 21, random_state=0)
    >>> decoder = bf.LatentStateDecoder(random_state=0).fit(episodes)
    >>> decoder.n_states_, bf.misclassification_rate(model.decoding, decoder.labels_)
    (4, 0.0)
    >>> decoder.predict([10**12]), decoder.predict_proba([10**12]).round(2)
    (array([-1]), array([[0.25, 0.25, 0.25, 0.25]]))
    >>> decoder.check(episodes).verdict
    'The block model suits these data: no table predicts clearly better.'
    >>> later = model.simulate(100, 21, random_state=1)
    >>> decoder.score(later) > -np.log(300).item()
    True
    >>> decoder.partial_fit(later).to_frame().columns.tolist()
    ['context', 'state', 'probability', 'visits', 'name']
    """

    def transform(self, X: Any) -> Floats:
        """Return the posteriors of `predict_proba` as one matrix, with sequences end to end.

        Examples
        --------
        >>> log = [["home", "shoe", "cart", "home"], ["ad", "hat", "cart"], ["home", "hat"]]
        >>> LatentStateDecoder(3, random_state=0).fit(50 * log).transform(log[1:3]).shape
        (5, 3)
        """
        posteriors = self.predict_proba(X)
        stacked = np.concatenate(posteriors) if isinstance(posteriors, list) else posteriors
        return stacked.reshape(-1, self.n_states_)

    def fit_predict(self, X: Any, y: None = None) -> Any:
        """Fit, and return what `predict` gives for `X`. `y` is ignored."""
        return self.fit(X).predict(X)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns of `transform`. `input_features` is ignored."""
        return self.state_names_

    def _findings(self) -> tuple[str, pd.DataFrame]:
        return describe_fit(self), self.describe().reset_index()
