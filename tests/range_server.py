"""Serves byte ranges of a directory's files on loopback, with latency and faults.

It mocks an HTTP server and the read API of GCS. Benchmarks run it in a separate
process: `python -m tests.range_server DIRECTORY LATENCY_SECONDS [FAULT]`.
"""

import asyncio
import collections
import contextlib
import email.utils
import functools
import os
import random
import sys
import threading
import time
from urllib import parse

BENCHMARK_RATE_LIMIT = 300


class RangeServer:
    """An HTTP server for the files in `directory`.

    Attributes:
        latency: Delay before each response, in seconds.
        fault: Maps a request path to the fault to inject: None, an HTTP status,
            a `(status, headers, body)` tuple, a float (seconds of further delay),
            "truncate" (send half of the body) or "hang" (never respond).
        request_text: The request line and headers that `fault` is called for.
        requests: The `(path, byte_count)` of each GET that read a file.
    """

    def __init__(self, directory, latency=0.0):
        self.directory, self.latency = directory, latency
        self.fault = lambda path: None
        self.has_etags = True
        self.request_text = ""
        self.requests = []
        self.in_flight = self.max_in_flight = 0
        self._transports = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            self._loop.create_server(
                lambda: _Connection(self), "127.0.0.1", 0, backlog=4096
            )
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def count_bytes_read(self, suffix):
        return sum(size for path, size in self.requests if path.endswith(suffix))

    @contextlib.contextmanager
    def serve_in_thread(self):
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            self._loop.call_soon_threadsafe(self._server.close)
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            # Connections that were being accepted would be reported at exit.
            for task in asyncio.all_tasks(self._loop):
                task.cancel()
            for transport in list(self._transports):
                transport.abort()
            self._loop.run_until_complete(asyncio.sleep(0))


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self._server, self._received = server, b""

    def connection_made(self, transport):
        self._transport = transport
        self._server._transports.add(transport)

    def connection_lost(self, error):
        self._server._transports.remove(self._transport)

    def data_received(self, data):
        self._received += data
        if self._received.endswith(b"\r\n\r\n"):
            request, self._received = self._received.decode(), b""
            server = self._server
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
            server._loop.call_later(server.latency, self._handle_request, request)

    def _handle_request(self, request):
        server = self._server
        server.in_flight -= 1
        target = request.split(" ", 2)[1]
        path = parse.unquote(target.partition("?")[0])
        server.request_text = request
        fault = server.fault(path)
        if isinstance(fault, float):
            return server._loop.call_later(fault, self._send_file, request, path, None)
        if isinstance(fault, tuple):
            return self._send_response(*fault)
        if isinstance(fault, int):
            # Real object storage echoes parts of the request in error bodies.
            return self._send_response(fault, {}, target.encode())
        if fault == "hang":
            return None
        return self._send_file(request, path, fault)

    def _send_file(self, request, path, fault):
        server = self._server
        try:
            file = open(f"{server.directory}{path}", "rb", buffering=0)  # noqa: SIM115
        except OSError:
            return self._send_response(404, {}, b"")
        with file:
            stat = os.fstat(file.fileno())
            headers = {"Last-Modified": _format_http_date(int(stat.st_mtime))}
            if server.has_etags:
                headers["ETag"] = f'"{stat.st_mtime_ns}-{stat.st_size}"'
            range_header = request.lower().partition("range: bytes=")[2]
            byte_range = range_header.partition("\r")[0]
            status, first, stop = 200, 0, stat.st_size
            if byte_range:
                start, _, last = byte_range.partition("-")
                status, first, stop = 206, int(start), min(int(last or stop) + 1, stop)
                if first >= stop:
                    return self._send_response(416, {}, b"")
                headers["Content-Range"] = f"bytes {first}-{stop - 1}/{stat.st_size}"
            if request.startswith("HEAD"):
                return self._send_response(
                    status, headers | {"Content-Length": stop}, b""
                )
            body = os.pread(file.fileno(), stop - first, first)
        server.requests.append((path, len(body)))
        if fault == "truncate":
            self._send_response(
                status, headers | {"Content-Length": len(body)}, body[: len(body) // 2]
            )
            return self._transport.close()
        return self._send_response(status, headers, body)

    def _send_response(self, status, headers, body):
        if self._transport.is_closing():
            return
        lines = [
            f"{k}: {v}\r\n" for k, v in {"Content-Length": len(body), **headers}.items()
        ]
        self._transport.write(
            f"HTTP/1.1 {status} -\r\n{''.join(lines)}\r\n".encode() + body
        )


@functools.cache
def _format_http_date(timestamp):
    return email.utils.formatdate(timestamp, usegmt=True)


def make_token_bucket(rate, capacity, clock=time.monotonic):
    """Returns a function that tells whether a request is within the rate limit."""
    tokens, last_time = capacity, None

    def is_accepted():
        nonlocal tokens, last_time
        now = clock()
        if last_time is not None:
            tokens = min(capacity, tokens + (now - last_time) * rate)
        last_time = now
        if tokens < 1:
            return False
        tokens -= 1
        return True

    return is_accepted


def make_benchmark_faults():
    """Returns functions for `RangeServer.fault`, by name."""
    is_accepted = make_token_bucket(BENCHMARK_RATE_LIMIT, BENCHMARK_RATE_LIMIT)
    rng = random.Random(0)
    return {
        "none": lambda path: None,
        "rate_limit": lambda path: None if is_accepted() else 503,
        "slow_tail": lambda path: 2.0 if rng.random() < 0.01 else None,
    }


def serve_benchmark(directory, latency, fault_name="none"):
    get_fault = make_benchmark_faults()[fault_name]
    counts = collections.Counter()

    def count_request(path):
        fault = get_fault(path)
        counts["rejected" if fault == 503 else "accepted"] += 1
        return fault

    with RangeServer(directory, float(latency)).serve_in_thread() as server:
        server.requests = collections.deque(maxlen=1)
        server.fault = count_request
        print(server.url, flush=True)
        # Each line asks for the counts. The parent's exit closes the pipe.
        for _ in sys.stdin:
            print(counts["accepted"], counts["rejected"], flush=True)


if __name__ == "__main__":
    serve_benchmark(*sys.argv[1:])
