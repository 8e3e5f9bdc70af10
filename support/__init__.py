"""File formats, guards and plumbing: what the scripts stand on, and an experiment need not open."""
