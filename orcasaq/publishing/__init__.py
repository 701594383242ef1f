"""Putting finished builds on the Hub."""
