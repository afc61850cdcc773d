"""Jittable operations behind `grain_packing.jax`."""
