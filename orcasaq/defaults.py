"""How much text each measuring verb takes, unless it is told otherwise. The command line shows these too."""

EVALUATION_TOKENS = 16384
EVALUATION_WINDOW = 256
AUDIT_TOKENS = 896
AUDIT_WINDOW = 128
