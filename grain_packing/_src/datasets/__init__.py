"""The public Grain classes. They validate arguments and assemble the parts."""
