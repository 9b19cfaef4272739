"""A fit beside its data: the information matrix, and the estimates' covariance."""
