"""`--rounding calibrated`: rounding each layer against the inputs that it sees on real text."""
