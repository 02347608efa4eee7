"""`convert`, and the calibration that makes its layers imitate the ones they replace."""
