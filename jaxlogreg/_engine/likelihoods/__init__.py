"""Likelihoods: what one row contributes, as a function of its logits."""
