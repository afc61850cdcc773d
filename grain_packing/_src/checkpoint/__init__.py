"""Checkpoint formats, their migrations and their verification."""
