"""All knowledge of Grain's class names and private attributes."""
