"""What writing safely takes on each system. Network shares lack some of it."""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path

IS_MACOS = sys.platform == "darwin"
# From macOS's sys/fcntl.h.
F_PREALLOCATE = 42
F_FULLFSYNC = 51
_F_ALLOCATEALL = 4
_F_PEOFPOSMODE = 3
_FSTORE = struct.Struct("=Iiqqq")  # Flags, where from, offset, length, and how much was allocated.
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOLCK, errno.ENOTTY, errno.EINVAL)


def sync(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's own cache."""
    if not (IS_MACOS and _if_supported(fcntl.fcntl, descriptor, F_FULLFSYNC)):
        os.fsync(descriptor)


def preallocate(path: Path, size: int) -> None:
    """On macOS, where parallel writes into a sparse file have been reported to corrupt it."""
    if not IS_MACOS:
        return
    with path.open("ab") as file:
        missing = size - file.tell()
        if missing > 0:
            request = _FSTORE.pack(_F_ALLOCATEALL, _F_PEOFPOSMODE, 0, missing, 0)
            _if_supported(fcntl.fcntl, file.fileno(), F_PREALLOCATE, request)
            file.truncate(size)  # Space past the end is given up when the file is closed.


def try_to_lock(descriptor: int) -> bool:
    """False if another process holds the file. A share that has no locks at all can't say."""
    try:
        if not _if_supported(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _if_supported(fcntl.lockf, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    return True


def _if_supported(call: Callable[..., object], *arguments: object) -> bool:
    try:
        call(*arguments)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True
