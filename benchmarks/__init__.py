"""Times tfos-app beside the other ways to train the same model. Run `python -m benchmarks`."""
