"""Mounts a directory read-only through FUSE, with read errors on demand.

Reads of a file fail with EIO while a file of that name plus ".fail" is beside it.
Run it as `python -m tests.fuse_mount DIRECTORY MOUNT_POINT [direct_io]`.
"""

import errno
import os
import sys

_STAT_FIELDS = ("st_mode", "st_nlink", "st_size")


def mount_directory(directory, mount_point, uses_direct_io):
    import mfusepy

    class FileSystem(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            stat = os.stat(directory + path)
            fields = {name: getattr(stat, name) for name in _STAT_FIELDS}
            return fields | {"st_mtime": stat.st_mtime_ns}

        def open(self, path, file_info):
            file_info.direct_io = uses_direct_io
            file_info.keep_cache = True
            return 0

        def read(self, path, size, offset, fh):
            if os.path.exists(f"{directory}{path}.fail"):
                raise mfusepy.FuseOSError(errno.EIO)
            with open(directory + path, "rb") as file:
                return os.pread(file.fileno(), size, offset)

    mfusepy.FUSE(FileSystem(), mount_point, raw_fi=True, foreground=True, ro=True)


if __name__ == "__main__":
    mount_directory(sys.argv[1], sys.argv[2], "direct_io" in sys.argv[3:])
