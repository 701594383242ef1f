"""Writing builds."""
