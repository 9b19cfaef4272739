"""The change of coordinates between the caller's coefficients and the solver's point."""

from typing import NamedTuple

from jaxlogreg._precision import Array, matmul, namespace


class Basis(NamedTuple):
    """Coordinates in which a row x reads z = ([1, x - centre] * scale) @ mix.

    Attributes:
        centre: Subtracted from each column, shape (d,).
        scale: Multiplies the intercept's column and each centred one, shape (d + 1,).
        mix: An upper triangular matrix that decorrelates the columns, or None to leave them.
        free: False where the point stays 0: an aliased column, or an intercept not asked for.
    """

    centre: Array
    scale: Array
    mix: Array | None
    free: Array

    def design(self, X: Array) -> Array:
        """Return the rows of X in these coordinates, shape (n, d + 1)."""
        xp = namespace(self, X)
        # Centring comes first: folded into the coefficients, it would cancel their digits.
        Z = xp.concatenate([xp.ones((len(X), 1), self.scale.dtype), X - self.centre], axis=1)
        # Junk in a row of weight zero must not overflow, since 0 * inf is NaN.
        limit = xp.finfo(self.scale.dtype).max ** 0.45
        Z = xp.clip(Z * self.scale, -limit, limit)
        return Z if self.mix is None else matmul(Z, self.mix)

    def centred(self, point: Array) -> Array:
        """Return the logit at the centre, followed by the caller's coefficients."""
        return self.scale * (point if self.mix is None else matmul(self.mix, point))

    def to_raw(self, point: Array) -> tuple[Array, Array]:
        """Return the caller's intercept and coefficients."""
        centred = self.centred(point)
        return centred[0] - matmul(self.centre, centred[1:]), centred[1:]

    def from_raw(self, intercept: Array, coef: Array) -> Array:
        """Return the point for the caller's intercept and coefficients."""
        xp = namespace(self, intercept, coef)
        coef = xp.where(self.free[1:], coef, 0)
        return self.from_centred(xp.append(intercept + matmul(self.centre, coef), coef))

    def from_centred(self, centred: Array) -> Array:
        """Return the point that `centred` maps to these values."""
        xp, point = namespace(self, centred), centred / self.scale
        point = point if self.mix is None else xp.linalg.solve(self.mix, point)
        return xp.where(self.free, point, 0)

    def raw(self) -> "Basis":
        """Return the caller's own coordinates, with the same columns held at 0."""
        xp = namespace(self)
        return Basis(xp.zeros_like(self.centre), xp.ones_like(self.scale), None, self.free)
