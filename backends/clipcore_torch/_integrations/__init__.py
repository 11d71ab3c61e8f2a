"""DeepSpeed, DDP's `join`, and what the trainers' callbacks share."""
