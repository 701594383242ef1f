"""Auditing the role prior on one model, and fitting a better policy. `auditor` has the steps in order."""
