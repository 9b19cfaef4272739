"""The coordinates in which a fit is solved: centred, whitened, or in the row space."""
