"""The code that runs beside a runtime, in a process of its own. It imports nothing else of OrcaSAQ."""
