"""What runs in the engine's workers: the checks at start-up, the faster sampler, and keyed drafts."""
