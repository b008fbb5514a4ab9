"""An S3 mock on this machine, with dummy credentials and no look-up of others."""

import logging
import os
import threading
import uuid
from dataclasses import dataclass, field
from urllib.parse import parse_qs

import dask
import fsspec
import pytest
import s3fs
from moto.server import create_backend_app
from werkzeug.serving import make_server


@dataclass
class Server:
    environment: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # the method, path and bytes sent of each
    prefix: str = ""  # the only one that the credentials are for
    before: object = None  # called with each request's method and path

    def wrap(self, application):
        def counted(request, start):
            method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
            wanted = path + "/" + parse_qs(request["QUERY_STRING"]).get("prefix", [""])[0]
            if self.prefix not in wanted or (self.before and self.before(method, path)):
                start("403 Forbidden", [("Content-Length", "0")])
                return []
            body = b"".join(application(request, start))
            self.requests.append((method, path, len(body)))
            return [body]

        return counted


@pytest.fixture(scope="session")
def _server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    application = server.wrap(create_backend_app("s3"))
    http = make_server("127.0.0.1", 0, application, threaded=True)
    server.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.server_port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    threading.Thread(target=http.serve_forever, daemon=True).start()
    s3fs.S3FileSystem.clear_instance_cache()  # once, since a new client takes a second
    yield server
    http.shutdown()


@pytest.fixture
def server(_server, monkeypatch):
    for name, value in _server.environment.items():
        monkeypatch.setenv(name, value)
    _server.requests.clear()
    _server.before, _server.prefix = None, ""
    return _server


@pytest.fixture(params=["threads", "workers"])
def anywhere(request, server):
    """Each place where tasks run. The shared workers are told of the mock."""
    if request.param == "threads":
        yield
        return
    client = request.getfixturevalue("client")
    client.run(lambda values: os.environ.update(values), server.environment)
    with dask.config.set(scheduler=client):
        yield


@pytest.fixture
def s3(server):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(url := f"s3://test-{uuid.uuid4().hex}")
    return url
