"""Families are data: what a runtime needs beyond the generic layout rules."""
