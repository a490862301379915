"""DiPmark against its peers on real generations. Run `python -m benchmarks.evaluation --help`."""
