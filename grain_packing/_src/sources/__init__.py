"""File formats: token files, Megatron, Arrow and Parquet."""
