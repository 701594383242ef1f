"""How much text each verb takes, unless it is told otherwise."""

EVALUATION_TOKENS = 16384
EVALUATION_WINDOW = 256
AUDIT_TOKENS = 896
AUDIT_WINDOW = 128
