"""A drop-in for scikit-learn's `LogisticRegressionCV`, on the code for paths."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import sklearn
from numpy.typing import ArrayLike
from scipy import special
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.class_weight import compute_class_weight

from jaxlogreg._common.precision import float64, usual_promotion
from jaxlogreg._common.wording import require_flag
from jaxlogreg._data import tables
from jaxlogreg._data.inputs import PerRow, TableLike, as_array, as_numbers
from jaxlogreg._data.labels.target import ClassWeight
from jaxlogreg._engine.sources.placement import with_room
from jaxlogreg.fitting._fit import fit_quietly
from jaxlogreg.fitting._options import Options
from jaxlogreg.paths._cross_validation import CrossValidation
from jaxlogreg.paths._folds import FoldsLike
from jaxlogreg.paths._grids import Grid
from jaxlogreg.sklearn._estimator import LogisticRegression, row_weights

# Until 1.10, scikit-learn repeats most attributes for each class.
IS_LEGACY = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 10)


class LogisticRegressionCV(LogisticRegression):
    """Logistic regression that chooses C and `l1_ratio` by cross-validation, like scikit-learn's.

    The parameters and attributes are those there. Every fold has the same C, and every fit is the
    exact optimum, so `tol` and `max_iter` have no effect. Either `Cs` or `alphas`, their
    reciprocals, gives the grid. By default the score is the accuracy, and the attributes have the
    shapes that the installed scikit-learn gives them.
    """

    __module__ = "jaxlogreg.sklearn"

    def __init__(
        self,
        *,
        Cs: int | ArrayLike | None = None,
        alphas: int | ArrayLike | None = None,
        l1_ratios: Sequence[float] | None = None,
        fit_intercept: bool = True,
        cv: FoldsLike | None = None,
        dual: bool = False,
        penalty: str = "deprecated",
        scoring: str | Callable[..., float] | None = None,
        solver: str = "lbfgs",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: ClassWeight | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        random_state: object = None,
        use_legacy_attributes: bool | None = None,
    ) -> None:
        self.Cs, self.alphas, self.l1_ratios, self.penalty = Cs, alphas, l1_ratios, penalty
        self.cv, self.scoring, self.refit = cv, scoring, refit
        self.fit_intercept, self.intercept_scaling = fit_intercept, intercept_scaling
        self.class_weight, self.use_legacy_attributes = class_weight, use_legacy_attributes
        self.solver, self.dual, self.tol, self.max_iter = solver, dual, tol, max_iter
        self.random_state, self.verbose, self.n_jobs = random_state, verbose, n_jobs

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit every fold at every penalty, and keep the best. `groups` go to the splitter."""
        require_flag("refit", self.refit)
        is_legacy = IS_LEGACY if self.use_legacy_attributes is None else self.use_legacy_attributes
        require_flag("use_legacy_attributes", is_legacy)
        (Cs, alphas), ratios = self._strengths(), self._ratios()
        features, y = self._validated(X, y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_[0]}. A fit needs two.")
        given = None if sample_weight is None else row_weights(sample_weight, len(y))
        by_class = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=given
        )
        weight = by_class[codes] * (1 if given is None else given)
        folds = list(check_cv(self.cv, y, classifier=True).split(features, y, groups))
        for k, (_, test) in enumerate(folds):
            if not len(test) or not (given is None or given[test].any()):
                raise ValueError(f"Fold {k} has no weight to test on. Choose other folds.")

        rows = self._with_constant(features, len(self.classes_)), PerRow(codes, weight)
        paths = [self._paths(*rows, folds, alphas, ratio) for ratio in ratios]
        # Their axes are folds, ratios and Cs; and then logits, and coefficients with the intercept.
        estimates, steps = (np.stack(parts, axis=1) for parts in zip(*paths, strict=True))
        scores = np.empty(steps.shape)
        for k, (_, test) in enumerate(folds):
            held_out = features[test], codes[test], None if given is None else given[test]
            scores[k] = self._scores(estimates[k], *held_out)
        if self.refit:
            c, r = np.unravel_index(scores.sum(axis=0).T.argmax(), (len(Cs), len(ratios)))
            options = self._options()._replace(
                l1=ratios[r] * alphas[c], l2=(1 - ratios[r]) * alphas[c]
            )
            model, _ = fit_quietly(*rows, options)
            self.coef_, self.intercept_ = self._as_attributes(model.intercept, model.coef)
        else:
            flat = scores.transpose(0, 2, 1).reshape(len(folds), -1).argmax(axis=1)
            c, r = np.unravel_index(flat, (len(Cs), len(ratios)))
            best = estimates[np.arange(len(folds)), r, c].mean(axis=0)
            self.coef_, self.intercept_ = best[:, :-1].copy(), best[:, -1].copy()
        self.Cs_, self.alphas_, self.alpha_ = Cs, alphas, float(1 / Cs[c].mean())
        self.l1_ratios_ = np.array([None] if self.l1_ratios is None and is_legacy else ratios)
        self.C_: Any = float(Cs[c].mean())
        self.l1_ratio_: Any = float(ratios[r].mean())
        self.scores_: Any = scores
        self.coefs_paths_: Any = estimates if self.fit_intercept else estimates[..., :-1]
        self.n_iter_, self.solver_ = steps, self.solver
        if is_legacy:
            self._in_legacy_shapes()
        return self

    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the score by `scoring`."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return get_scorer(self.scoring or "accuracy")(self, X, y, **weights)

    def _strengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of C, and of alpha."""
        if self.Cs is not None and self.alphas is not None:
            raise ValueError("Cs and alphas are both set. Set only one: alphas is 1 / Cs.")
        name, given = ("Cs", self.Cs) if self.alphas is None else ("alphas", self.alphas)
        if given is None or isinstance(given, Integral):
            Cs = np.logspace(-4, 4, 10 if given is None else max(int(given), 0))
            alphas = 1 / Cs
        else:
            values = np.asarray(as_numbers(name, as_array(name, given)), float)
            with np.errstate(divide="ignore"):
                Cs, alphas = (values, 1 / values) if name == "Cs" else (1 / values, values)
        if Cs.ndim != 1 or not len(Cs) or not (Cs > 0).all():
            raise ValueError(f"{name} is {given!r}. Pass how many to try, or values above 0.")
        return Cs, alphas

    def _ratios(self) -> np.ndarray:
        if self.penalty not in ("deprecated", "elasticnet", "l1", "l2"):
            raise ValueError(f"penalty is {self.penalty!r}. Pass 'l1', 'l2' or 'elasticnet'.")
        if self.l1_ratios is None and self.penalty != "elasticnet":
            return np.array([float(self.penalty == "l1")])
        ratios = np.array(self.l1_ratios, float)
        if ratios.ndim != 1 or not len(ratios) or not ((ratios >= 0) & (ratios <= 1)).all():
            raise ValueError(f"l1_ratios is {self.l1_ratios!r}. Pass numbers between 0 and 1.")
        if self.penalty in ("l1", "l2") and (ratios != (self.penalty == "l1")).any():
            raise ValueError(f"penalty={self.penalty!r} contradicts l1_ratios. Set only one.")
        return ratios

    def _options(self) -> Options:
        return Options(
            l2=1.0,
            fit_intercept=self.fit_intercept and not self._has_constant,
            n_classes=len(self.classes_) if len(self.classes_) > 2 else None,
        )

    @float64()
    @usual_promotion()
    def _paths(
        self,
        X: Any,
        per_row: PerRow,
        folds: list[tuple[np.ndarray, np.ndarray]],
        alphas: np.ndarray,
        ratio: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each fold's estimates at each C, and the steps that they took."""
        options, order = self._options(), np.argsort(-alphas)
        table = tables.read(X, per_row, options.reading._replace(may_stay=False))
        grid = Grid(ratio * alphas[order], (1 - ratio) * alphas[order], ())
        pairs = [(train, train) for train, _ in folds]  # The held-out rows are scored here.
        paths = with_room(
            X, lambda: CrossValidation(table, options, pairs, scales_penalty=False).in_folds(grid)
        )
        estimates = [[np.column_stack(self._as_attributes(*fit[:2])) for fit in p] for p in paths]
        steps = [[max(fit.n_iter, 1) for fit in path] for path in paths]
        as_given = np.argsort(order)
        return np.array(estimates)[:, as_given], np.array(steps, np.int32)[:, as_given]

    def _scores(
        self, estimates: np.ndarray, X: Any, codes: np.ndarray, weight: np.ndarray | None
    ) -> np.ndarray:
        """Return one fold's score at each ratio and C."""
        each = estimates.reshape(-1, *estimates.shape[2:])
        if self.scoring not in (None, "accuracy", "neg_log_loss"):
            scorer, candidate = get_scorer(self.scoring), LogisticRegression()
            # A scorer that is named takes 1 as the positive class, and the second is meant.
            is_named = isinstance(self.scoring, str)
            candidate.classes_ = np.arange(len(self.classes_)) if is_named else self.classes_
            scores = []
            weights = {} if weight is None else {"sample_weight": weight}
            for own in each:
                candidate.coef_, candidate.intercept_ = own[:, :-1], own[:, -1]
                scores.append(scorer(candidate, X, candidate.classes_[codes], **weights))
            return np.reshape(scores, estimates.shape[:2])
        # A scorer would take longer to check its arguments than these fits take.
        flat = each.reshape(-1, each.shape[-1])
        logits = (X @ flat[:, :-1].T + flat[:, -1]).reshape(len(codes), *each.shape[:2])
        if logits.shape[2] == 1:
            logits = np.concatenate([0 * logits, logits], axis=2)
        if self.scoring == "neg_log_loss":
            log_proba = special.log_softmax(logits, axis=2)[np.arange(len(codes)), :, codes]
            by_row = np.maximum(log_proba, np.log(np.finfo(float).eps))
        else:
            by_row = logits.argmax(axis=2) == codes[:, None]
        return np.average(by_row, axis=0, weights=weight).reshape(estimates.shape[:2])

    def _in_legacy_shapes(self) -> None:
        """Repeat the attributes for each logit, with C before the ratio, and that only if given."""
        named = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        ratio = None if self.l1_ratios is None and self.refit else self.l1_ratio_
        self.C_, self.l1_ratio_ = np.full(len(named), self.C_), np.array([ratio] * len(named))
        parts = [part.swapaxes(1, 2) for part in (self.scores_, self.coefs_paths_, self.n_iter_)]
        scores, paths, n_iter = (p[:, :, 0] if self.l1_ratios is None else p for p in parts)
        self.scores_, self.n_iter_ = dict.fromkeys(named, scores), n_iter[None]
        self.coefs_paths_ = {name: paths[..., k, :] for k, name in enumerate(named)}
