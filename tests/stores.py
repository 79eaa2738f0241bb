"""Servers on loopback that stand for remote storage, and fail on request."""

import logging
import os
import threading
from contextlib import contextmanager

import fsspec
import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

KEY_ID, SECRET_KEY, TOKEN = "AKIADUMMYKEYID", "dummy-secret-key", "dummy-session-token"


@contextmanager
def serving(application):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield f"127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


class S3:
    """moto, behind a check of the key's id. Requests for which `fails` holds get no answer."""

    def __init__(self):
        from moto.server import create_backend_app

        self._moto = create_backend_app("s3")
        self.mend()

    def mend(self):
        self.fails = lambda request: False
        self.writes = []

    def __call__(self, environ, start_response):
        request = Request(environ)
        if self.fails(request):
            environ["werkzeug.socket"].shutdown(2)
            raise ConnectionAbortedError
        if KEY_ID not in request.headers.get("Authorization", ""):
            request.get_data()
            echo = f"Bad token {request.headers.get('X-Amz-Security-Token')}"
            refusal = f"<Error><Code>InvalidAccessKeyId</Code><Message>{echo}</Message></Error>"
            return Response(refusal, 403)(environ, start_response)
        if request.method not in ("GET", "HEAD"):
            self.writes.append((request.method, request.path))
        return self._moto(environ, start_response)


@contextmanager
def local_s3():
    """This process, and any that it starts meanwhile, can reach no other S3."""
    import s3fs
    from moto.s3.models import s3_backends

    s3_backends.reset()  # Moto keeps buckets for the whole process, and not for one server.
    with serving(store := S3()) as host, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://{host}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": TOKEN,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_CONFIG_DIR": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.delitem(fsspec.config.conf, "s3", raising=False)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        store.fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        yield store
        s3fs.S3FileSystem.clear_instance_cache()
