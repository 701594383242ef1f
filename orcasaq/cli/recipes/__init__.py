"""`orcasaq firefly`: Firefly's verbs and flags."""
