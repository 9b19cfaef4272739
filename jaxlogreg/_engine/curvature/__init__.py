"""Ways to apply an inverse Hessian. Each has `solve(vector)`, and can be traced."""
