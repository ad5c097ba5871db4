"""Samples, batches, axes and targets: the nouns that hold tensors."""
