"""The compiled code that decodes, fits and packs matrices."""
