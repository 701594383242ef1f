"""The command line: one module a verb. Verbs import their work when called, so that --help is quick."""
