"""Who may read a file."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Modes for new files and folders. The umask, or the folder's default ACL, can only remove permissions from them.
PRIVATE = 0o660
# The mode for files that hold no user names, and that other users' programs must read.
PUBLIC = 0o666
_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Access:
    """A file's exact mode, whatever the umask, and its owner, group and ACL. An id of -1 is left unchanged."""

    mode: int
    owner: int = -1
    group: int = -1
    acl: bytes | None = None

    @staticmethod
    def of(path: Path) -> "Access":
        found, acl = path.stat(), None
        with suppress(OSError):
            acl = os.getxattr(path, _ACL)
        return Access(stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, acl)

    def give(self, file: int) -> None:
        """Applies this to an open file. Only root can change the owner, and only a member can set a group."""
        mode = self.mode
        try:
            os.fchown(file, -1, self.group)
        except OSError:
            # The file keeps the writer's group, which must get no more rights than other users have.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if self.acl:
            os.setxattr(file, _ACL, self.acl)
        # Some file systems have one mode for all their files.
        with suppress(PermissionError):
            os.fchmod(file, mode)
        with suppress(OSError):
            os.fchown(file, self.owner, -1)


def enterable(mode: int) -> int:
    """The folder mode that matches a file mode: whoever may read also gets execute permission."""
    return mode | (mode & 0o444) >> 2


def privately(path: str, flags: int) -> int:
    """An `opener` for `open` that creates files with the mode PRIVATE."""
    return os.open(path, flags, PRIVATE)
