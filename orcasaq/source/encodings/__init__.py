"""How releases store their weights."""
