"""A gateway on the loopback interface before the S3 server, which counts, denies and breaks off."""

import http.client
import http.server
import socket
import struct
import threading
from urllib.parse import parse_qs, unquote, urlsplit

RESET = "reset"


class Gateway:
    """`judge(request)` returns None to pass it on, `RESET`, or the code of an error of S3's."""

    def __init__(self, server, judge=lambda request: None):
        self.sent = 0
        """The bytes of all objects that have been read."""
        gateway, port = self, server.ports["s3.port"]

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                parts = urlsplit(self.path)
                self.key = unquote(parts.path).removeprefix("/bucket").removeprefix("/")
                self.query = {k: v[0] for k, v in parse_qs(parts.query, True).items()}
                verdict = judge(self)
                if verdict == RESET:
                    linger = struct.pack("ii", 1, 0)
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    self.close_connection = True
                elif verdict:
                    text = f"<Error><Code>{verdict}</Code><Message>{verdict}</Message></Error>"
                    self.answer(403, {"Content-Length": len(text)}, text.encode())
                else:
                    upstream = http.client.HTTPConnection("127.0.0.1", port)
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    reply = upstream.getresponse()
                    content = reply.read()
                    upstream.close()
                    gateway.sent += len(content) if self.key else 0
                    headers = {"Content-Length": len(content), **dict(reply.getheaders())}
                    headers.pop("Transfer-Encoding", None)
                    self.answer(reply.status, headers, content)

            def answer(self, status, headers, content):
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # A client may hang up at any time.
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
