"""The user's secret key, which is stored outside every run, and owner-only files."""

import os
import secrets
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from platformdirs import user_data_path

from xrayfuse.errors import XrayfuseError

KEY_BYTES = 32


def get_key_file() -> Path:
    return Path(os.environ.get("XRAYFUSE_KEY") or user_data_path("xrayfuse") / "key").expanduser()


def read_key() -> bytes | None:
    """Return the key, or None if its file is missing or unreadable."""
    try:
        return get_key_file().read_bytes().strip()
    except OSError:
        return None


def read_or_create_key() -> bytes:
    file = get_key_file()
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The lock and the atomic rename give concurrent jobs the same, complete key.
        with FileLock(f"{file}.lock"):
            if not file.exists():
                temporary_file = Path(f"{file}.draft")
                with open_private_file(temporary_file) as stream:
                    stream.write(secrets.token_hex(KEY_BYTES).encode())
                temporary_file.replace(file)
    key = file.read_bytes().strip()
    if len(key) < KEY_BYTES:
        raise XrayfuseError(
            f"{file} is too short to be a secret key. Delete it to get a new one, or set "
            "XRAYFUSE_KEY to another file"
        )
    return key


def open_private_file(file: Path) -> BinaryIO:
    """Create `file` anew with mode 600, so that no other user holds a descriptor to it."""
    file.unlink(missing_ok=True)
    return open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))
