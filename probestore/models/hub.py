"""Hub access. One request names a repository's commit and files; a cached file, or a listed commit, needs none."""

import json
import re
from contextlib import suppress
from pathlib import Path

from probestore.errors import InvalidInputError, ProbestoreError
from probestore.files import write_atomically

_LISTING_TIMEOUT_SECONDS = 30


def list_repository(name: str, revision: str | None) -> tuple[str, frozenset[str]]:
    """The commit of `revision`, and the names of its files. Without a connection, they come from the cache."""
    from huggingface_hub import model_info
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils import validate_repo_id

    validate_repo_id(name)
    revision = revision or "main"
    if _is_commit(revision) and (file_names := _read_listing(name, revision)):
        return revision, file_names
    try:
        info = model_info(name, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
    except RevisionNotFoundError:
        raise InvalidInputError(f"cannot load model {name!r}: it has no revision {revision!r}") from None
    except Exception as error:  # The transport's exception classes differ between releases of the hub client.
        if cached := _list_cached_repository(name, revision):
            return cached
        if isinstance(error, RepositoryNotFoundError):
            reason = "there is no such directory, and the hub does not know this name or needs `hf auth login`"
            raise InvalidInputError(f"cannot load model {name!r}: {reason}") from None
        reason = f"it is not cached, and the hub request failed ({type(error).__name__}: {error})".splitlines()[0]
        raise ProbestoreError(f"cannot load model {name!r}: {reason}") from None
    commit, file_names = str(info.sha), frozenset(sibling.rfilename for sibling in info.siblings or ())
    if not _is_commit(commit):
        raise ProbestoreError(f"cannot load model {name!r}: the hub answered with the invalid commit {commit!r}")
    with suppress(ProbestoreError):  # The cache may be read-only.
        write_atomically(_get_listing_path(name, commit), json.dumps(sorted(file_names)).encode())
        if revision != commit:
            write_atomically(_get_repository_directory(name) / "refs" / revision, commit.encode())
    return commit, file_names


def download_file(name: str, commit: str, file_name: str) -> None:
    from huggingface_hub import hf_hub_download

    if not (get_snapshot_directory(name, commit) / file_name).is_file():
        hf_hub_download(name, file_name, revision=commit)


def get_snapshot_directory(name: str, commit: str) -> Path:
    return _get_repository_directory(name) / "snapshots" / commit


def _list_cached_repository(name: str, revision: str) -> tuple[str, frozenset[str]] | None:
    """A snapshot that another program cached has no listing, and its file names are used instead."""
    reference = _get_repository_directory(name) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    if not (snapshot := get_snapshot_directory(name, commit)).is_dir():
        return None
    cached_names = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
    return commit, _read_listing(name, commit) or frozenset(cached_names)


def _read_listing(name: str, commit: str) -> frozenset[str]:
    try:
        return frozenset(json.loads(_get_listing_path(name, commit).read_bytes()))
    except OSError, ValueError:
        return frozenset()


def _get_listing_path(name: str, commit: str) -> Path:
    return _get_repository_directory(name) / "probestore" / f"{commit}.json"


def _get_repository_directory(name: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / repo_folder_name(repo_id=name, repo_type="model")


def _is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None
