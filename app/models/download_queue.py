"""The downloads that are not finished. Each is a folder, with what was asked for and has come."""

import contextlib
import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from app.errors import Cancelled, TryAgain, UserError
from app.files import check_room, replacing, size_or_zero
from app.models import quants
from app.models.folder import ModelsFolder
from app.models.repository import RemoteFile, Repository
from app.models.sources import HubSource
from app.progress import Progress

Kind = Literal["model", "adapter"]
_RECORD = "download.json"
_UNSAFE_NAME = re.compile(
    r'[\\/:*?"<>|\x00-\x1f\ud800-\udfff]|[. ]$|^$|^.{200}|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)',
    re.IGNORECASE,
)


class Download(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)

    source: HubSource
    kind: Kind
    name: str | None = None
    accepted: tuple[str, ...] = ()  # an adapter's config fields that the user declared harmless
    commit: str | None = None  # It is resumed at the commit that it began with.
    total: int = 0
    is_queued: bool = False  # whether the window is to go on with it unasked
    asked_at: float = 0

    @field_validator("source")
    @classmethod
    def _normal(cls, source: HubSource) -> HubSource:
        return replace(source, quant=source.quant and quants.normal(source.quant))

    @property
    def id(self) -> str:
        return hashlib.sha256(ascii([self.kind, *vars(self.source).values()]).encode()).hexdigest()[
            :12
        ]

    @property
    def title(self) -> str:
        return self.name or " · ".join(
            filter(None, [str(self.source), (self.source.quant or "").upper()])
        )


class DownloadQueue:
    def __init__(self, models: ModelsFolder) -> None:
        self._models = models

    def _folder(self, download: Download) -> Path:
        return self._models.downloads / download.id

    def all(self) -> list[Download]:
        found = map(_read, self._models.downloads.glob(f"*/{_RECORD}"))
        return sorted(filter(None, found), key=lambda download: download.asked_at)

    def get(self, download: Download) -> Download | None:
        return _read(self._folder(download) / _RECORD)

    def received(self, download: Download) -> int:
        return sum(map(size_or_zero, self._folder(download).glob("*/*")))

    def save(self, download: Download, **changes: Any) -> Download:
        """Record a download, or change what is recorded of it."""
        self._models.check_present()
        saved = self.get(download) or download.model_copy(update={"asked_at": time.time()})
        saved = saved.model_copy(update=changes)
        with replacing(self._folder(download) / _RECORD) as scratch:
            scratch.write_text(saved.model_dump_json(), encoding="utf-8")
        return saved

    @contextlib.contextmanager
    def held(self, download: Download) -> Iterator[None]:
        """Keep other windows and commands off it."""
        self._models.check_present()
        self._models.locks.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self._models.locks / f"{download.id}.lock").acquire(timeout=1)
        except Timeout as error:
            raise TryAgain(
                f"{download.source.repo} is being downloaded by another window or command. "
                "Wait for that."
            ) from error
        with held:
            yield

    def discard(self, download: Download) -> None:
        with self.held(download):
            self._delete(download)

    def _delete(self, download: Download) -> None:
        shutil.rmtree(self._folder(download), ignore_errors=True)
        with contextlib.suppress(OSError):
            self._models.downloads.rmdir()

    def repository(self, download: Download, progress: Progress) -> Repository:
        from app.models.hub import open_repository  # Slow to import, and seldom needed.

        return open_repository(download.source, progress, (self.get(download) or download).commit)

    @contextlib.contextmanager
    def working_on(self, download: Download, progress: Progress) -> Iterator[None]:
        """Its files are deleted afterwards, unless another try could use them."""
        with self.held(download):
            try:
                yield
            except BaseException as error:
                is_refused = isinstance(error, UserError) and not isinstance(error, TryAgain)
                is_dropped = isinstance(error, Cancelled) and not progress.paused
                is_wanted = (self.get(download) or download).is_queued or progress.paused
                if is_refused or is_dropped or not (is_wanted or self.received(download)):
                    self._delete(download)
                raise
            self._delete(download)

    def fetch(
        self,
        download: Download,
        repository: Repository,
        files: Sequence[RemoteFile],
        progress: Progress,
        room_for: Callable[[int], int] = lambda size: 0,
    ) -> list[Path]:
        """Return where each file is. `room_for` gives the space that using them will take."""
        from app.models import hub
        from app.models.download import Transfer, part_of
        from app.models.hub_requests import explained

        if unsafe := [file.path for file in files if _is_unsafe(file)]:
            raise UserError(f"{repository.id} has a file name that cannot be saved: {unsafe[0]!r}.")
        targets = [self._place(download, repository, file) for file in files]
        with explained(repository.id):
            files = [hub.measured(repository, file, progress) for file in files]
        total = sum(file.size or 0 for file in files)
        here = sum(size_or_zero(path) or size_or_zero(part_of(path)) for path in targets)
        shown_total = total if all(file.size for file in files) else 0
        self.save(download, commit=repository.commit, total=shown_total)
        check_room(self._folder(download), total - here + room_for(total))
        done = 0

        def report(count: int) -> None:
            label = f"Downloading {repository.id}"
            progress.report(label, done + count, shown_total, in_bytes=True)

        for file, target in zip(files, targets, strict=True):
            target.parent.mkdir(exist_ok=True)
            if not target.exists():
                with explained(repository.id):
                    Transfer(hub.address_of(repository, file), file, target, progress, report).run()
            done += target.stat().st_size
        return targets

    def _place(self, download: Download, repository: Repository, file: RemoteFile) -> Path:
        """Of the hub's path only the last name is used. Files that lay together still do."""
        key = hashlib.sha256(ascii([repository.commit, file.folder]).encode()).hexdigest()[:8]
        return self._folder(download) / key / file.name


def _is_unsafe(file: RemoteFile) -> bool:
    return bool(_UNSAFE_NAME.search(file.name) or {"..", ".", ""} & set(file.path.split("/")))


def _read(record: Path) -> Download | None:
    try:
        return Download.model_validate_json(record.read_bytes())
    except (OSError, ValidationError):
        return None
