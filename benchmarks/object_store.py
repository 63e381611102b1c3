"""An S3 server on loopback, from moto, behind a relay that can fail as a network does."""

import contextlib
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from unittest import mock

HOST = "127.0.0.1"
BUCKET = "s3://bucket"


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as store:
            threading.Thread(target=self._pass, args=(store, self.request), daemon=True).start()
            self._pass(self.request, store, uploads=True)

    def _pass(self, source, target, uploads=False):
        relay, passed = self.server, 0
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and not relay.down:
                passed += len(data)
                if uploads and relay.stall_after and passed > relay.stall_after:
                    relay.stalled.set()
                    while source.recv(65536):
                        pass
                    break
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    """While `down`, it drops connections. An upload beyond `stall_after` bytes never arrives."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__((HOST, 0), _Connection)
        self.target, self.down = target, False
        self.stall_after, self.stalled = None, threading.Event()


def _make_bucket(port, server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://{HOST}:{port}/bucket", method="PUT")
    while True:
        try:
            return direct.open(request).close()
        except OSError:
            if server.poll() is not None:
                raise
            time.sleep(0.1)


@contextlib.contextmanager
def serving():
    """Points this process and its children at the server alone, with dummy keys."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    relay = Relay((HOST, port))
    own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    own |= {"AWS_ENDPOINT_URL": f"http://{HOST}:{relay.server_address[1]}"}
    own |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    own |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    own |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    own |= {"AWS_MAX_ATTEMPTS": "1", "NO_PROXY": HOST, "no_proxy": HOST}
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with mock.patch.dict(os.environ, own, clear=True), subprocess.Popen(command, **quiet) as server:
        try:
            _make_bucket(port, server)
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            yield relay
            relay.shutdown()
        finally:
            server.kill()
            relay.server_close()
