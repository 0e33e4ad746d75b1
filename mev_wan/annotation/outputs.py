"""Writing a stage's files, but never over what a person has written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.content import hash_file


class Outputs:
    """The files of the stage whose main output is `out`. `folder`, beside it, remembers what was written.

    Stages of one `kind` may replace each other's files. Those that label share the default, as they keep reviews.
    """

    def __init__(self, out: Path, kind: str = "labels") -> None:
        self._kind = kind
        self.folder = out.absolute().with_name(f"{out.absolute().name}.work")

    def is_free(self, path: Path) -> bool:
        """Whether `path` is absent, empty, or still as this stage wrote it."""
        if not path.is_file():
            return not path.exists()
        return path.stat().st_size == 0 or self._receipt(path).exists()

    def check(self, *paths: Path) -> None:
        """Call this before the slow work."""
        for path in paths:
            if path.is_dir():
                raise InputError(f"{path}: is a folder, but the output is a file")
            if not self.is_free(path):
                raise InputError(
                    f"{path}: was changed since this command wrote it, or is not its work, and is left as it is; "
                    "move it away or choose another output"
                )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """`atomic_path`, which refuses a file that is not free."""
        with atomic_path(path, durable=True) as draft:
            yield draft
            receipt = self._receipt(draft)  # before the file, so that a crash between the two cannot disown it
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
            self.check(path)

    def _receipt(self, path: Path) -> Path:
        return self.folder / "written" / self._kind / hash_file(path)
