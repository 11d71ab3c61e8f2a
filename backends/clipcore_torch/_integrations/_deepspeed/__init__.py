"""DeepSpeed, whose engine holds the gradients. Nothing here imports it."""
