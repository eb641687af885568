"""Asking the Hugging Face hub what a repository holds, and saying why when it will not answer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors

from app.errors import UserError
from app.models.sources import HubSource

_LISTING_TIMEOUT = 20
# Otherwise the library makes a request of its own, and reports on the program that it runs in.
constants.HF_HUB_DISABLE_TELEMETRY = True


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int | None
    sha256: str | None

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]


@dataclass(frozen=True)
class Repository:
    """A repository at one commit, so that its files cannot change under a download."""

    id: str
    commit: str
    files: list[RemoteFile]

    def folder_of(self, source: HubSource) -> str:
        """Return the folder that a source points at, or that holds the file it points at."""
        for file in self.files:
            if file.path == source.path:
                return file.folder
        if source.path and not any(f.path.startswith(f"{source.path}/") for f in self.files):
            raise UserError(f"{self.id} has no file or folder {source.path}. Check the address.")
        return source.path

    def within(self, folder: str) -> dict[str, RemoteFile]:
        return {file.name: file for file in self.files if file.folder == folder}


def open_repository(source: HubSource) -> Repository:
    api = HfApi()
    with explained(source.repo):
        info = api.model_info(source.repo, revision=source.revision, timeout=_LISTING_TIMEOUT)
        commit = info.sha or source.revision or "main"
        files = [
            RemoteFile(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else None)
            for entry in api.list_repo_tree(source.repo, recursive=True, revision=commit)
            if isinstance(entry, RepoFile)
        ]
    return Repository(source.repo, commit, files)


@contextlib.contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turn each way in which talking to the hub fails into its own sentence."""
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise UserError(
            f"Offline mode is on (HF_HUB_OFFLINE), so {repo} cannot be fetched. "
            "Turn it off, or add a file from disk."
        ) from error
    except errors.HFValidationError as error:
        raise UserError(f"{repo} is not a hub id. One looks like owner/repository.") from error
    except errors.HfHubHTTPError as error:
        raise UserError(_refusal(repo, error)) from error
    except httpx2.HTTPError as error:
        raise UserError(
            f"{httpx2.URL(constants.ENDPOINT).host} could not be reached, so you may be offline. "
            "Check your network connection and proxy, or add a file from disk."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            "The hub's address answered with something other than a repository. "
            "A proxy or a network's sign-in page may be in the way."
        ) from error


def _refusal(repo: str, error: errors.HfHubHTTPError) -> str:
    status = error.response.status_code
    token = "set HF_TOKEN to a token of yours that may read it"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on its Hugging Face page, and {token}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision. Check the address."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return f"{repo} was not found on disk or on the hub. Check its name. If private, {token}."
    if status == 401:
        return f"The hub did not accept your sign-in for {repo} (401). Check or unset HF_TOKEN."
    if status == 403:
        return f"The hub or a proxy refused access to {repo} (403). If it is private, {token}."
    return f"The hub could not serve {repo} just now ({status}). Try again in a few minutes."
