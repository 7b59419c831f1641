"""A loopback proxy that delays each HTTP request, and spoils some."""

import random
import re
import socket
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress

# "refused" never reaches the server. "lost" does its work, and then reports an error.
FAULTS = ("refused", "lost", "cut in the head", "cut in the body")
# Other ways to refuse, by S3's error code.
STATUS = {
    "RequestTimeout": 400,
    "InvalidPart": 400,
    "AccessDenied": 403,
    "OperationAborted": 409,
    "ConditionalRequestConflict": 409,
}


def _refusal(code):
    body = f"<Error><Code>{code}</Code></Error>" if code in STATUS else ""
    head = f"HTTP/1.1 {STATUS.get(code, 503)} Error\r\nContent-Length: {len(body)}"
    return f"{head}\r\nConnection: close\r\n\r\n{body}".encode()


def at_random(rate):
    dice = random.Random(0)
    return lambda request: dice.choice(FAULTS) if dice.random() < rate else None


def at_first(*faults):
    """These faults in turn, for each request. An upload that starts again counts as the same."""
    left = defaultdict(lambda: iter(faults))
    return lambda request: next(left[re.sub(r"uploadId=[^& ]*", "", request)], None)


class Proxy:
    def __init__(self, upstream, latency=0.03, spoil=lambda request: None):
        self._upstream, self._latency, self.spoil = upstream, latency, spoil
        self._server = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._server.getsockname()[1]
        self.faults = Counter()
        self.requests = []
        self.sent = []  # the size of each piece that went to the server

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        _close(self._server)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                server = socket.create_connection(("127.0.0.1", self._upstream))
                exchange = {"answered": True, "fault": None}
                # Before either relay starts, since it closes both ends if the client hangs up.
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for relay in (self._requests, self._replies):
                    threading.Thread(
                        target=self._run, args=(relay, client, server, exchange), daemon=True
                    ).start()

    def _run(self, relay, client, server, exchange):
        with suppress(OSError):
            relay(client, server, exchange)
        _close(client)
        _close(server)

    def _requests(self, client, server, exchange):
        while data := client.recv(1 << 18):
            if exchange["answered"]:
                request = data[:500].partition(b"\r\n")[0].decode(errors="replace")
                exchange.update(answered=False, fault=self.spoil(request))
                self.faults[exchange["fault"]] += 1
                self.requests.append(request)
                time.sleep(self._latency)
                if exchange["fault"] in ("refused", *STATUS):
                    return _refuse(client, exchange["fault"])
            self.sent.append(len(data))
            server.sendall(data)
        return None

    def _replies(self, client, server, exchange):
        buffer = memoryview(bytearray(1 << 20))
        while data := buffer[: server.recv_into(buffer)]:
            exchange["answered"] = True
            if fault := exchange["fault"]:
                head = bytes(data).find(b"\r\n\r\n") + 4
                cut = head // 2 if fault == "cut in the head" else (head + len(data)) // 2
                return client.sendall(_refusal(fault) if fault == "lost" else data[:cut])
            client.sendall(data)
        return None


def _refuse(client, code):
    client.sendall(_refusal(code))
    while client.recv(1 << 18):  # closing on unread data would reset the connection
        pass


def _close(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
