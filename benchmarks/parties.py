"""The processes of a round with no training: fssl's clients, and both ends of bare gRPC. They import no PyTorch."""

import hashlib
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import safetensors.numpy

from fssl_client.connection import Connection
from fssl_common.runtime import allocator
from fssl_common.wire import federation_pb2 as pb
from fssl_common.wire.chunks import cut


def clients(address, decode, *names):
    """With `decode`, each turns the model into arrays and back, as Flower's NumPyClient does."""

    def take_part(name):
        connection = Connection(address, name)
        connection.join()
        while (task := connection.next_task()).kind == pb.Task.TRAIN:
            model = connection.download(task.model)
            if decode == "True":
                model = safetensors.numpy.save(safetensors.numpy.load(model))
            connection.upload(task.round, model, 1)
            del model
        connection.close()

    allocator.reuse_freed_memory()  # As fssl-client does.
    for name in names[1:]:
        threading.Thread(target=take_part, args=[name]).start()
    take_part(names[0])


def digest(chunks):
    running = hashlib.sha256()
    for chunk in chunks:
        running.update(chunk)
    return running.digest()


def bare_server(address, model, clients, rounds):
    chunks, ends = list(cut(Path(model).read_bytes())), []
    everyone = threading.Barrier(int(clients), lambda: ends.append(time.time()))

    def up(requests, context):
        answer = digest(requests)
        everyone.wait()
        return answer

    methods = {
        "Down": grpc.unary_stream_rpc_method_handler(lambda request, context: iter(chunks)),
        "Up": grpc.stream_unary_rpc_method_handler(up),
    }
    server = grpc.server(ThreadPoolExecutor(2 * int(clients)), [grpc.method_handlers_generic_handler("Bare", methods)])
    server.add_insecure_port(address)
    server.start()
    while len(ends) < int(rounds):
        time.sleep(0.1)
    server.stop(1).wait()
    print(json.dumps(ends))


def bare_client(address, rounds):
    allocator.reuse_freed_memory()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for _ in range(int(rounds)):
            chunks = list(channel.unary_stream("/Bare/Down")(b"", wait_for_ready=True))
            assert channel.stream_unary("/Bare/Up")(iter(chunks)) == digest(chunks)


if __name__ == "__main__":
    {"clients": clients, "bare-server": bare_server, "bare-client": bare_client}[sys.argv[1]](*sys.argv[2:])
