"""The caller's arrays, frames, labels and batches, checked and put in one form."""
