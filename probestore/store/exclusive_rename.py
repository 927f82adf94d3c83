"""Giving a complete file its final name atomically, unless that name exists."""

import ctypes
import errno
import os

_UNSUPPORTED_ERRNOS = {errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK}
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


def publish_file(source_path: str, target_path: str) -> None:
    """Raise FileExistsError if `target_path` exists. The caller deletes `source_path`, which may remain."""
    for publish in (os.link, _rename_without_replacing):
        try:
            return publish(source_path, target_path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    # Creating the target exclusively and then writing it would let readers, or a kill, see a partial manifest.
    raise OSError(
        errno.EINVAL,
        "its file system has neither hard links nor exclusive renames, and a safe commit needs one of them; "
        "write to an s3:// address, or to a local disk and copy the finished store",
    )


def _rename_without_replacing(source_path: str, target_path: str) -> None:
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)  # Linux only
    if renameat2 is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if renameat2(_AT_FDCWD, os.fsencode(source_path), _AT_FDCWD, os.fsencode(target_path), _RENAME_NOREPLACE):
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), target_path)
