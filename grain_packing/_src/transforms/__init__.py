"""Transforms of single elements, for use before packing."""
