"""Byte ranges of local files and object storage, independent of file formats."""
