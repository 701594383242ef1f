"""A layout taken from what the runtime's own loader does to a release."""
