"""Zip files in a shared folder that mirror a local one. Each is written once, and never changed."""

import contextlib
import os
import secrets
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

# Each new node reads all that is kept, so beyond this the oldest archives go.
MOST_BYTES = 2**30


@dataclass(frozen=True)
class Archives:
    shared: Path
    local: Path
    # Older local files are other jobs' work, which may have been dropped from the archives.
    began: float

    def fetch(self) -> None:
        """Unpack the files that the local folder lacks."""
        with self._lock(), tempfile.TemporaryDirectory(dir=self.local, prefix=".") as scratch:

            def unpack(archive: zipfile.ZipFile) -> None:
                for name in archive.namelist():
                    if not (self.local / name).exists():
                        # By way of a rename, since another job on this node may be reading.
                        draft = Path(archive.extract(name, scratch))
                        target = self.local / draft.relative_to(scratch)
                        target.parent.mkdir(parents=True, exist_ok=True)
                        draft.replace(target)

            self._each_archive(unpack)

    def keep(self) -> None:
        """Add an archive of the new local files that no archive has."""
        with self._lock():
            kept: set[tuple[str, int]] = set()
            self._each_archive(lambda a: kept.update((m.filename, m.file_size) for m in a.filelist))
            # With the size, so that a file that was caught half written is kept again.
            if new := sorted(self._new_files() - kept):
                self._pack([name for name, _ in new])
                self._drop_the_oldest()

    def _lock(self) -> FileLock:
        return FileLock(self.local / ".lock")

    def _newest_first(self) -> list[Path]:
        return sorted(self.shared.glob("*.zip"), reverse=True)

    def _each_archive(self, use: Callable[[zipfile.ZipFile], None]) -> None:
        for path in self._newest_first():
            try:
                with zipfile.ZipFile(path) as archive:
                    use(archive)
            except FileNotFoundError:  # another node has just dropped it
                continue
            except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
                path.unlink(missing_ok=True)  # it is damaged, and its files will be compiled again

    def _new_files(self) -> set[tuple[str, int]]:
        found = set()
        for folder, subfolders, names in os.walk(self.local):
            subfolders[:] = [name for name in subfolders if not _is_passing(name)]
            for path in (Path(folder, name) for name in names if not _is_passing(name)):
                with contextlib.suppress(FileNotFoundError):
                    if (status := path.stat()).st_mtime >= self.began - 1:  # file times are coarse
                        found.add((str(path.relative_to(self.local)), status.st_size))
        return found

    def _pack(self, names: list[str]) -> None:
        draft = self.shared / f"{time.time_ns()}-{secrets.token_hex(4)}.partial"
        try:
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        archive.write(self.local / name, name)
            draft.rename(draft.with_suffix(".zip"))
        finally:
            draft.unlink(missing_ok=True)

    def _drop_the_oldest(self) -> None:
        total = 0
        for number, path in enumerate(self._newest_first()):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
                if number and total > MOST_BYTES:
                    path.unlink()


def _is_passing(name: str) -> bool:
    """Locks, and the drafts that torch and Triton rename when they are whole."""
    return name.startswith((".", "tmp.")) or name.endswith((".lock", ".tmp"))
