"""Links between a client and a server on loopback: a slow one with deep buffers, and an HTTP proxy."""

import contextlib
import queue
import socket
import socketserver
import threading
import time


def pump(source, sink, bytes_per_second=None):
    """It takes whatever comes at once, as a relay with deep buffers does, and passes it on at the given rate."""
    waiting = queue.SimpleQueue()

    def take():
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                waiting.put(data)
        waiting.put(b"")

    threading.Thread(target=take, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := waiting.get():
            time.sleep(len(data) / bytes_per_second if bytes_per_second else 0)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def relay(target, bytes_per_second=None, proxy=False):
    """Yields its address and, as a proxy, the requests that it got. Whatever those ask for, it goes to `target`."""
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if proxy:
                requests.append(self.request.recv(4096).decode().splitlines()[0])
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as onward:
                threading.Thread(target=pump, args=(self.request, onward, bytes_per_second), daemon=True).start()
                pump(onward, self.request, bytes_per_second)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", requests
        finally:
            server.shutdown()
