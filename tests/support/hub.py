"""A model hub on loopback, with as much of the real one's API as a download needs."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextmanager
def hub(files, status=200, requests=None):
    """Serves `files`, each name's bytes, as any repository. Yields its URL.

    With another `status`, it answers only that. It notes each path in the list `requests`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            if requests is not None:
                requests.append(path)
            if status != 200:
                self.send_error(status)
                return
            name = path.partition("/resolve/")[2].partition("/")[2]
            siblings = [{"rfilename": each} for each in files]
            listing = {"id": "owner/repo", "sha": COMMIT, "siblings": siblings}
            body = files[name] if name else json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
