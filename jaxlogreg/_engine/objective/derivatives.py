"""The queries that sum the loss and its hand-derived derivatives."""

from typing import Any, ClassVar, NamedTuple

from jaxlogreg._arrays import Array, matmul, namespace
from jaxlogreg._engine.likelihoods.custom import ImplicitHessians
from jaxlogreg._engine.likelihoods.firth import with_leverage
from jaxlogreg._engine.likelihoods.terms import DiagonalHessians, Terms
from jaxlogreg._engine.objective.design import Design
from jaxlogreg._engine.objective.lanes import pooled
from jaxlogreg._engine.objective.query import AtPoint
from jaxlogreg._engine.objective.rows import CurvedRows, Rows
from jaxlogreg._engine.objective.statistics import larger


class Evaluation(NamedTuple):
    """What a solver learns at a point.

    Attributes:
        fourth_moments: Each column's sum of fourth powers over the rows that have curvature. Its
            fourth root bounds their entries, and so how far a step can move their logits.
    """

    value: Array
    gradient: Array
    hessian: Array = None
    fourth_moments: Array = None


class Gradient(AtPoint):
    """The loss and its gradient, Z' residual."""

    is_repeated: ClassVar[bool] = True

    def __call__(self, Z: Design, rows: Rows) -> Evaluation:
        return _first_order(Z, self.terms(Z, rows))

    def unmixed(self) -> "Gradient":
        return Gradient(self.basis.unmixed(), self.likelihood, self.in_columns(self.point))

    def mixed(self, answer: Evaluation) -> Evaluation:
        return answer._replace(gradient=self.from_columns(answer.gradient))

    def expanded(self, Z: Design, rows: Rows) -> tuple[Evaluation, CurvedRows]:
        """Return the answer, and the rows with their Hessians."""
        terms = self.terms(Z, rows)
        return _first_order(Z, terms), CurvedRows(rows.X, terms.hessians)


class Hessian(AtPoint):
    """The loss, its gradient, its Hessian and the fourth moments."""

    is_quadratic: ClassVar[bool] = True

    def __call__(self, Z: Design, rows: Rows) -> Evaluation:
        Z = Z.prepared()
        terms = self.terms(Z, rows)
        curvature = terms.hessians.diagonal
        fourth_moments = Z.transposed((curvature != 0).astype(curvature.dtype), 4).ravel()
        hessian = _hessian(Z, terms.hessians, curvature)
        return Evaluation(*_first_order(Z, terms)[:2], hessian, fourth_moments)


class OfCurvature(AtPoint):
    """A query that needs only the rows' Hessians, and so can be put to `CurvedRows` too."""

    def hessians(self, Z: Design, rows: Rows | CurvedRows) -> Any:
        return rows.hessians if isinstance(rows, CurvedRows) else self.terms(Z, rows).hessians

    def only(self, rows: Rows | CurvedRows, kept: Array) -> Rows | CurvedRows:
        if isinstance(rows, CurvedRows):
            return rows._replace(hessians=rows.hessians.scaled(kept))
        return super().only(rows, kept)


class EachHessian(OfCurvature):
    """Each row's Hessian in its logits, for `per_row`."""

    def __call__(self, Z: Design, rows: Rows | CurvedRows) -> Any:
        return self.hessians(Z, rows)


class Product(OfCurvature):
    """The Hessian times a vector."""

    vector: Array
    is_repeated: ClassVar[bool] = True

    def __call__(self, Z: Design, rows: Rows | CurvedRows) -> Array:
        change = Z.times(self.shaped(self.vector))
        return Z.transposed(self.hessians(Z, rows).times(change)).ravel()

    def unmixed(self) -> "Product":
        vectors = self.in_columns(self.point), self.in_columns(self.vector)
        return Product(self.basis.unmixed(), self.likelihood, *vectors)

    def mixed(self, answer: Array) -> Array:
        return self.from_columns(answer)


class HessianDiagonal(OfCurvature):
    """For each logit, the intercept's row of its block of the Hessian, and its diagonal."""

    copies_rows: ClassVar[bool] = True

    def __call__(self, Z: Design, rows: Rows | CurvedRows) -> tuple[Array, Array]:
        curvature = abs(self.hessians(Z, rows).diagonal)
        return Z.transposed(curvature).ravel(), Z.transposed(curvature, 2).ravel()


class SharedHessian(OfCurvature):
    """One logit's block of the Hessian, averaged over the logits, and over lanes that share X."""

    is_quadratic: ClassVar[bool] = True

    def block_rows(self, n_bytes: int) -> int:
        p = len(self.basis.scale)
        return max(n_bytes // (8 * (p + self.n_logits)), p)

    def __call__(self, Z: Design, rows: Rows | CurvedRows) -> Array:
        curvature = abs(self.hessians(Z, rows).diagonal)
        return Z.gram(pooled(rows.X, curvature if curvature.ndim == 1 else curvature.mean(axis=1)))


class WholeHessian(OfCurvature):
    """The Hessian alone."""

    is_quadratic: ClassVar[bool] = True

    def __call__(self, Z: Design, rows: Rows | CurvedRows) -> Array:
        hessians = self.hessians(Z, rows)
        return _hessian(Z, hessians, hessians.diagonal)


class Movement(OfCurvature):
    """The most that a step moves any logit of a row that has curvature."""

    step: Array
    merge = staticmethod(larger)

    def __call__(self, Z: Design, rows: Rows | CurvedRows) -> Array:
        has_curvature = self.hessians(Z, rows).diagonal != 0
        return (abs(Z.times(self.shaped(self.step))) * has_curvature).max().astype(self.step.dtype)


class FirthGradient(AtPoint):
    """The loss, Firth's gradient, and the Hessian it would have at fixed leverages.

    Attributes:
        root: root root' is the inverse of the information matrix.
    """

    root: Array
    is_quadratic: ClassVar[bool] = True

    def __call__(self, Z: Design, rows: Rows) -> Evaluation:
        terms = self.terms(Z, rows)
        leverage = terms.hessians.diagonal * (Z.times(self.root) ** 2).sum(axis=1)
        terms = with_leverage(terms, self.logits(Z, rows), leverage)
        return Evaluation(*_first_order(Z, terms)[:2], Z.gram(terms.hessians.diagonal))


def _first_order(Z: Design, terms: Terms) -> Evaluation:
    gradient = Z.transposed(terms.residual).ravel()
    return Evaluation(terms.loss.sum().astype(gradient.dtype), gradient)


def _hessian(Z: Design, hessians: Any, diagonal: Array) -> Array:
    if isinstance(hessians, ImplicitHessians):
        whole, (n, K) = Z.whole(), hessians.logits.shape
        blocks = [
            matmul(whole.T, (whole[:, :, None] * hessians.row(k)[:, None]).reshape(n, -1))
            for k in range(K)
        ]
        return namespace(*blocks).stack(blocks, axis=1).reshape(-1, blocks[0].shape[1])
    if isinstance(hessians, DiagonalHessians):
        return Z.gram(diagonal)
    root = namespace(diagonal).sqrt(hessians.weight)
    return Z.coupled_gram(diagonal, hessians.p * root[:, None])
