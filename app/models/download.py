"""Downloading files with progress and cancel, which huggingface_hub's own download lacks."""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx2
from filelock import FileLock, Timeout
from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from app.errors import Cancelled, UserError
from app.files import check_room, sha256
from app.models.hub import RemoteFile, Repository, explained
from app.progress import Progress

_ATTEMPTS = 3
_UNSAFE_NAME = re.compile(r'[\\/:*?"<>|\0]|^\.*$')


def download(
    repository: Repository,
    files: Sequence[RemoteFile],
    folder: Path,
    partials: Path,
    progress: Progress,
) -> None:
    """Fetch files side by side into `folder`. What a failure leaves in `partials` is resumed."""
    total = sum(file.size or 0 for file in files)
    label = f"Downloading {repository.id}"
    parts = {file: partials / _partial_name(repository, file) for file in files}
    check_room(partials, total - sum(map(_size, parts.values())))
    if unsafe := [file.path for file in files if _UNSAFE_NAME.search(file.name)]:
        raise UserError(f"{repository.id} has a file name that cannot be saved: {unsafe[0]!r}.")

    done = 0

    def report(count: int) -> None:
        progress.check()
        progress.report(label, done + count, total, in_bytes=True)

    lock = FileLock(partials / f"{hashlib.sha256(repository.id.encode()).hexdigest()[:16]}.lock")
    try:
        with lock.acquire(timeout=1), explained(repository.id):
            for file, part in parts.items():
                _fetch(repository, file, part, report)
                done += _size(part)
            for file, part in parts.items():
                part.replace(folder / file.name)
    except Timeout as error:
        raise UserError(f"{repository.id} is being downloaded already. Wait for that.") from error
    except Cancelled:
        for part in parts.values():
            part.unlink(missing_ok=True)
        raise


def _partial_name(repository: Repository, file: RemoteFile) -> str:
    key = f"{repository.id}@{repository.commit}/{file.path}/{file.sha256}"
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.part"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(
    repository: Repository, file: RemoteFile, part: Path, report: Callable[[int], None]
) -> None:
    url = hf_hub_url(repository.id, file.path, revision=repository.commit)
    if not file.size:
        part.unlink(missing_ok=True)  # With no size, a part cannot be told from the whole.
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            if not file.size or _size(part) < file.size:
                _receive(url, part, report)
            break
        except httpx2.TransportError:
            if attempt == _ATTEMPTS:
                raise
    wrong_size = bool(file.size) and _size(part) != file.size
    if wrong_size or (file.sha256 and sha256(part) != file.sha256):
        part.unlink()
        raise UserError(
            f"{file.name} arrived damaged: it does not match the hub's checksum or size. Try again."
        )


def _receive(url: str, part: Path, report: Callable[[int], None]) -> None:
    have = _size(part)
    report(have)
    # httpx drops the token when a redirect leaves the hub's host.
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if have:
        headers["Range"] = f"bytes={have}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        if response.is_error:
            response.read()
            hf_raise_for_status(response)
        if response.headers.get("content-type", "").startswith("text/html"):
            raise UserError(
                "A web page came in place of the file. "
                "A proxy or a network's sign-in page may be in the way."
            )
        with part.open("ab" if response.status_code == 206 else "wb") as output:
            for chunk in response.iter_bytes():
                output.write(chunk)
                report(output.tell())
