"""Which tensors a step works on, their names, and how they are sharded."""
