"""Rounds with no training under Flower's SuperLink. It writes their ends as JSON beside the model."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    arrays = ArrayRecord(message.content["arrays"].to_numpy_ndarrays())
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


@server.main()
def main(grid, context):
    model, count, ends = Path(context.run_config["model"]), context.run_config["clients"], []

    class Timed(FedAvg):
        def aggregate_train(self, server_round, replies):
            assert sum(not reply.has_error() for reply in replies) == count
            outcome = super().aggregate_train(server_round, replies)
            ends.append(time.time())
            return outcome

    strategy = Timed(fraction_evaluate=0, min_train_nodes=count, min_available_nodes=count)
    strategy.start(grid, ArrayRecord(list(np.load(model).values())), context.run_config["rounds"])
    model.with_suffix(".json").write_text(json.dumps(ends))
