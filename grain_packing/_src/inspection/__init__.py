"""Summaries and visualizations of packed rows."""
