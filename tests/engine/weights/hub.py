"""A stand-in for the Hugging Face hub, behind the real client. It opens no socket."""

import hashlib
import re
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils import _http

ROUTE = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)(?:/(.*))?)?")


class Hub:
    def __init__(self):
        self.folders = {}
        """The folders that the stand-in hub serves, by repository and revision."""
        self.downloads = []
        """The names of the files that were sent whole."""
        self.takes_ranges = True
        self.failure = None
        """An exception, or a status and an error code, with which every request is answered."""

    def publish(self, repository, folder, revision="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.folders[repository, revision] = self.folders[repository, commit] = commit, Path(folder)

    def answer(self, request):
        if isinstance(self.failure, Exception):
            raise self.failure
        if not (match := ROUTE.fullmatch(request.url.path)):
            return _error(404)
        _, repository, action, revision, file = match.groups()
        if self.failure or (repository, "main") not in self.folders:
            return _error(*self.failure or (401, "RepoNotFound"))
        if (repository, revision or "main") not in self.folders:
            return _error(404, "RevisionNotFound")
        commit, folder = self.folders[repository, revision or "main"]
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if action == "resolve":
            return (
                self._file(request, files[file], commit)
                if file in files
                else _error(404, "EntryNotFound", commit)
            )
        if action == "tree":
            entries = [
                {"type": "file", "path": name, "size": path.stat().st_size, "oid": _tag(path)}
                for name, path in files.items()
            ]
            return _error(404, "EntryNotFound") if file else httpx2.Response(200, json=entries)
        siblings = [{"rfilename": name} for name in files]
        return httpx2.Response(200, json={"id": repository, "sha": commit, "siblings": siblings})

    def _file(self, request, path, commit):
        data, headers = path.read_bytes(), {"X-Repo-Commit": commit, "ETag": f'"{_tag(path)}"'}
        if request.method == "HEAD":
            return httpx2.Response(200, headers=headers | {"Content-Length": str(len(data))})
        if self.takes_ranges and (
            wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        ):
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            return httpx2.Response(206 if part else 416, headers=headers, content=part)
        self.downloads.append(path.name)
        return httpx2.Response(200, headers=headers, content=data)


@contextmanager
def standing_in(cache):
    hub = Hub()
    transport, hooks = httpx2.MockTransport(hub.answer), {"request": [_http.hf_request_event_hook]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        patch.setattr("time.sleep", lambda _: None)
        huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport, event_hooks=hooks))
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)


def _tag(path):
    """Git's hash for a text file, and SHA-256 for one in large file storage."""
    return hashlib.new("sha1" if path.suffix == ".json" else "sha256", path.read_bytes()).hexdigest()


def _error(status, code=None, commit=None):
    headers = {"X-Error-Code": code, "X-Repo-Commit": commit}
    return httpx2.Response(status, headers={name: value for name, value in headers.items() if value})
