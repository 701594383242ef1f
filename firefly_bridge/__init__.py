"""Measuring releases and builds one decoder layer at a time, and the searches built on that."""

from .api import audit, evaluate

__all__ = ["audit", "evaluate"]
