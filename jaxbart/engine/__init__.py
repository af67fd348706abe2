"""Token ids in, token ids out: weights, compiled programs, slots and the scheduler."""
