"""An ordinary Flower client. With attacker=true in its node config, it plants a backdoor."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app import task

app = ClientApp()


@app.train()
def train(message, context):
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    task.train(model, context.node_config["shard"], context.node_config.get("attacker", False))
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": task.SHARD})}
    return Message(RecordDict(content), reply_to=message)
