"""Planners map element lengths to plans. They do not depend on Grain."""
