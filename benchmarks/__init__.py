"""Measurements of coview, beside its peers. Run `python -m benchmarks` for the list."""
