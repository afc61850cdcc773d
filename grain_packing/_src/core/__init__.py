"""Data types, interfaces and the fill routine, on NumPy alone."""
