"""Only the strategy differs from an ordinary Flower server. With defense="none", it is Flower's own."""

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from digits_app import task
from fssl.flower import DefendedStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    model, config = task.Net(), context.run_config
    options = {"fraction_evaluate": 0.0, "min_train_nodes": config["nodes"]}
    if config["defense"] == "none":
        strategy = FedAvg(**options)
    else:
        images, _ = task.digits(task.SERVER_ROWS)
        strategy = DefendedStrategy(model, images, config["defense"], **options)

    def evaluate(server_round, arrays):
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord(task.measure(model))

    strategy.start(grid, ArrayRecord(model.state_dict()), config["rounds"], evaluate_fn=evaluate)
