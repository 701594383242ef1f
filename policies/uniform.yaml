name: uniform
description: The base width everywhere, in groups of 64.
