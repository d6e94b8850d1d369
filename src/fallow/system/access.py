"""Who may read a file."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Modes to create with. The umask, or the folder's default ACL, can only take from them.
PRIVATE, PRIVATE_FOLDER = 0o660, 0o770
# For files that name nobody, and that other users' programs must read.
PUBLIC = 0o666
_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Access:
    """An exact mode, whatever the umask. An `owner` or `group` of -1 leaves the file's own."""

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
        """To an open file. Only root can give it away, and only a member can give it to a group."""
        mode = self.mode
        try:
            os.fchown(file, -1, self.group)
        except OSError:
            # The writer's own group must not get what was meant for another.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if self.acl:
            os.setxattr(file, _ACL, self.acl)
        # Some file systems have one mode for all their files.
        with suppress(PermissionError):
            os.fchmod(file, mode)
        with suppress(OSError):
            os.fchown(file, self.owner, -1)


def enterable(mode: int) -> int:
    """A folder's mode for the readers of a file's."""
    return mode | (mode & 0o444) >> 2


def privately(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, PRIVATE)
