"""An in-memory fake Hub on loopback, which serves the requests that huggingface_hub and kernels make."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from . import xet

TOKEN = "hf_fake_token"
LFS_THRESHOLD = 100_000  # files of at least this size use LFS or Xet
LFS_PART_SIZE = 1_000_000  # larger LFS files are uploaded in parts
REPO_PATTERN = r"(?P<name>[^/]+/[^/]+)"
API_PATTERN = rf"/api/(?P<kind>model|kernel)s/{REPO_PATTERN}"
ROUTES = []


def route(methods, pattern):
    def register(function):
        ROUTES.append((methods.split(), re.compile(pattern), function))
        return function

    return register


class HubError(Exception):
    def __init__(self, status, message, code=""):
        self.response = status, {"error": message}, {"X-Error-Message": message, "X-Error-Code": code}


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)

    def commit(self, branch, files):
        oid = hashlib.sha1(repr((len(self.commits), sorted(map(compute_blob_id, files.values())))).encode()).hexdigest()
        self.commits[oid] = files
        self.branches[branch] = oid
        return oid

    def resolve(self, revision):
        revision = unquote(revision or "main").removeprefix("refs/heads/")
        if (oid := self.branches.get(revision, revision)) not in self.commits:
            raise HubError(404, "Invalid rev id", "RevisionNotFound")
        return oid

    def get_files(self, revision="main"):
        return self.commits[self.resolve(revision)]


def compute_blob_id(content):
    if len(content) >= LFS_THRESHOLD:
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class FakeHub(ThreadingHTTPServer):
    """The server.

    `injected_errors` maps a pattern over "METHOD path" to a status, "drop" (close the connection), "drop_response"
    (handle the request, then close it) or "stall" (send nothing until the server stops). A tuple of status and bytes is
    a gateway's non-JSON error page.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.blobs = {}
        self.parts = {}
        self.xorbs = {}
        self.injected_errors = {}
        self.requests = []
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_request(self):
        address = urlsplit(self.path)
        self.query = parse_qs(address.query)
        self.body = self.read_body()
        request = f"{self.command} {address.path}"
        self.server.requests.append(request)
        injected = next(
            (injected for pattern, injected in self.server.injected_errors.items() if re.search(pattern, request)), None
        )
        if injected == "stall":
            self.server.stopping.wait(10)
        if injected in ("drop", "stall"):
            return
        try:
            if isinstance(injected, int):
                raise HubError(injected, "Injected error")
            status, content, headers = (*injected, {}) if isinstance(injected, tuple) else self.dispatch(address.path)
        except HubError as error:
            status, content, headers = error.response
        if injected == "drop_response":
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def dispatch(self, path):
        for methods, pattern, function in ROUTES:
            if self.command in methods and (match := pattern.fullmatch(path)):
                response = function(self, **match.groupdict())
                return response if isinstance(response, tuple) else (200, response, {})
        raise HubError(404, "The fake Hub has no such route")

    def authorize(self):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            raise HubError(401, "Invalid credentials in Authorization header")

    def get_repo(self, kind, name):
        if self.command not in ("GET", "HEAD"):
            self.authorize()
        repo = self.server.repos.get((kind or "model", name))
        if repo is None or (repo.private and self.headers["Authorization"] != f"Bearer {TOKEN}"):
            raise HubError(404, "Repository not found", "RepoNotFound")
        return repo

    def get_repo_url(self, kind, name):
        return f"{self.server.url}/{'kernels/' * (kind == 'kernel')}{name}"


@route("GET", "/api/whoami-v2")
def get_user(request):
    request.authorize()
    return {"type": "user", "name": "me", "orgs": []}


@route("POST", "/api/validate-yaml")
def validate_yaml(request):
    return {"errors": [], "warnings": []}


@route("POST DELETE", "/api/repos/(?:create|delete)")
def create_or_delete_repo(request):
    request.authorize()
    fields = json.loads(request.body)
    key = fields.get("type", "model"), f"{fields['organization']}/{fields['name']}"
    if request.command == "DELETE":
        del request.server.repos[key]
    elif key in request.server.repos:
        return 409, {"error": "You already created this repo", "url": request.get_repo_url(*key)}, {}
    else:
        request.server.repos[key] = Repo(private=fields.get("visibility") == "private")
        request.server.repos[key].commit("main", {".gitattributes": b"*.safetensors filter=lfs\n"})
    return {"url": request.get_repo_url(*key)}


@route("GET", API_PATTERN + "(?:/revision/(?P<revision>.+))?")
def get_repo_info(request, kind, name, revision):
    repo = request.get_repo(kind, name)
    siblings = [{"rfilename": path} for path in repo.get_files(revision)]
    return {"id": name, "sha": repo.resolve(revision), "private": repo.private, "siblings": siblings}


@route("GET", API_PATTERN + "/refs")
def list_refs(request, kind, name):
    heads = request.get_repo(kind, name).branches.items()
    branches = [{"name": branch, "ref": f"refs/heads/{branch}", "targetCommit": oid} for branch, oid in heads]
    return {"branches": branches, "converts": [], "tags": []}


@route("POST DELETE", API_PATTERN + "/branch/(?P<branch>.+)")
def create_or_delete_branch(request, kind, name, branch):
    branches = request.get_repo(kind, name).branches
    if request.command == "DELETE":
        del branches[branch]
    elif branch in branches:
        raise HubError(409, "Reference already exists")
    else:
        branches[branch] = branches["main"]
    return {}


@route("GET", API_PATTERN + "/tree/(?P<revision>[^/]+)/?(?P<directory>.*)")
def list_tree(request, kind, name, revision, directory):
    prefix = directory and unquote(directory) + "/"
    entries = {}
    for path, content in request.get_repo(kind, name).get_files(revision).items():
        if path.startswith(prefix):
            first, is_nested, _ = path.removeprefix(prefix).partition("/")
            if is_nested and request.query.get("recursive") != ["true"]:
                entries[first] = {"type": "directory", "path": prefix + first, "oid": "0" * 40}
            else:
                entries[path] = {"type": "file", "path": path, "size": len(content), "oid": compute_blob_id(content)}
    if not entries:
        raise HubError(404, "Entry not found", "EntryNotFound")
    return list(entries.values())


@route("GET HEAD", rf"/(?:(?P<kind>kernel)s/)?{REPO_PATTERN}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
def download(request, kind, name, revision, path):
    repo = request.get_repo(kind, name)
    headers = {"X-Repo-Commit": repo.resolve(revision)}
    if (content := repo.get_files(revision).get(unquote(path))) is None:
        return 404, {"error": "Entry not found"}, headers | {"X-Error-Code": "EntryNotFound"}
    return 200, content, headers | {"ETag": f'"{compute_blob_id(content)}"'}


@route("POST", API_PATTERN + "/preupload/(?P<revision>.+)")
def preupload(request, kind, name, revision):
    existing_oids = {
        path: compute_blob_id(content) for path, content in request.get_repo(kind, name).get_files(revision).items()
    }
    modes = {
        file["path"]: "lfs" if file["size"] >= LFS_THRESHOLD else "regular"
        for file in json.loads(request.body)["files"]
    }
    files = [
        {"path": p, "uploadMode": mode, "shouldIgnore": False, "oid": existing_oids.get(p)} for p, mode in modes.items()
    ]
    return {"files": files}


@route("POST", rf"/(?:(?P<kind>kernel)s/)?{REPO_PATTERN}\.git/info/lfs/objects/batch")
def handle_lfs_batch(request, kind, name):
    request.get_repo(kind, name)
    objects = json.loads(request.body)["objects"]
    for item in objects:
        if item["oid"] not in request.server.blobs:
            href = f"{request.server.url}/lfs/{item['oid']}"
            parts = {str(n + 1): f"{href}/{n + 1}" for n in range(-(-item["size"] // LFS_PART_SIZE))}
            header = {"chunk_size": str(LFS_PART_SIZE), **parts} if len(parts) > 1 else {}
            item["actions"] = {"upload": {"href": href, "header": header}}
    return {"objects": objects}


@route("PUT", r"/lfs/\w+/\d+")
def upload_lfs_part(request):
    etag = hashlib.sha1(request.body).hexdigest()
    request.server.parts[etag] = request.body
    return 200, b"", {"ETag": etag}


@route("PUT POST", r"/lfs/\w+")
def complete_lfs_upload(request):
    content = request.body
    if request.command == "POST":
        content = b"".join(request.server.parts[part["etag"]] for part in json.loads(request.body)["parts"])
    request.server.blobs[hashlib.sha256(content).hexdigest()] = content
    return {}


@route("POST", API_PATTERN + "/commit/(?P<branch>.+)")
def create_commit(request, kind, name, branch):
    repo = request.get_repo(kind, name)
    files = dict(repo.get_files(branch))
    for line in map(json.loads, request.body.splitlines()):
        key = line["key"]
        value = line["value"]
        if key == "header" and value.get("parentCommit", repo.resolve(branch)) != repo.resolve(branch):
            raise HubError(412, "A commit has happened since")
        if key == "file":
            files[value["path"]] = base64.b64decode(value["content"])
        elif key == "lfsFile":
            if value["oid"] not in request.server.blobs:
                raise HubError(400, "Your push was rejected because an LFS pointer pointed to a missing file")
            files[value["path"]] = request.server.blobs[value["oid"]]
        elif key == "deletedFile":
            del files[value["path"]]
    oid = repo.commit(branch, files)
    return {"commitOid": oid, "commitUrl": f"{request.get_repo_url(kind, name)}/commit/{oid}"}


@route("GET", API_PATTERN + "/xet-write-token/.+")
def get_xet_token(request, kind, name):
    request.authorize()
    fields = {"casUrl": request.server.url, "accessToken": "xet", "exp": 2**32}
    names = "X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"
    return 200, fields, dict(zip(names, fields.values(), strict=True))


@route("POST", r"/v1/xorbs/default/(?P<digest>\w+)")
def upload_xorb(request, digest):
    request.server.xorbs[digest] = list(xet.iter_chunks(request.body))
    return {"was_inserted": True}


@route("POST", "/v1/shards")
def upload_shard(request):
    for content in xet.iter_files(request.body, request.server.xorbs):
        request.server.blobs[hashlib.sha256(content).hexdigest()] = content
    return {"result": 1}
