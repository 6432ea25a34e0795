"""Links between a client and a server on loopback: a slow one with deep buffers, a long one, and an HTTP proxy."""

import contextlib
import queue
import socket
import socketserver
import threading
import time


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN


def pump(source, sink, bytes_per_second=None, delay=0):
    """It takes whatever comes at once, as a relay with deep buffers does, and passes it on at that rate and delay."""
    waiting = queue.SimpleQueue()

    def take():
        with contextlib.suppress(OSError):
            while data := source.recv(4096 if bytes_per_second else 1 << 20):
                waiting.put((time.monotonic() + delay, data))
        waiting.put(None)

    threading.Thread(target=take, daemon=True).start()
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, data in iter(waiting.get, None):
            time.sleep(max(due - time.monotonic(), len(data) / bytes_per_second if bytes_per_second else 0))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def relay(target, bytes_per_second=None, proxy=False, round_trip=0):
    """Yields its address and, as a proxy, the requests that it got. Whatever those ask for, it goes to `target`."""
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if proxy:
                requests.append(self.request.recv(4096).decode().splitlines()[0])
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2]))) as onward:
                link = bytes_per_second, round_trip / 2
                threading.Thread(target=pump, args=(self.request, onward, *link), daemon=True).start()
                pump(onward, self.request, *link)

    with Listener(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", requests
        finally:
            server.shutdown()
