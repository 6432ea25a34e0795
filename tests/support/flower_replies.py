"""Run in Flower's environment: the strategy gets hostile replies, and must do what `fssl.Aggregator` does."""

from types import SimpleNamespace

import torch
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict

import fssl

SETTINGS = {"secret": "shared", "defense.steps": 3, "defense.repair_steps": 2}


def reply(node, arrays, metrics):
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord(metrics)})
    return SimpleNamespace(content=content, metadata=SimpleNamespace(src_node_id=node), has_error=lambda: False)


torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten())
base, images, sound = module.state_dict(), torch.rand(8, 3, 8, 8), {"num-examples": 5, "loss": 2.0}
uploads = {str(n): {k: t + 0.01 * torch.rand(t.shape) if t.ndim else t for k, t in base.items()} for n in range(6)}
uploads["5"]["0.weight"][0] = torch.nan
expected = fssl.Aggregator(module, images, "sentry", SETTINGS).aggregate(base, uploads)

for as_record in (ArrayRecord, lambda weights: ArrayRecord([tensor.numpy() for tensor in weights.values()])):
    strategy = fssl.flower.DefendedStrategy(module, images, "sentry", SETTINGS, fraction_train=0.0)
    strategy.configure_train(1, as_record(base), None, None)
    replies = [reply(int(n), as_record(w), sound | {"odd": [1]} if n == "0" else sound) for n, w in uploads.items()]
    replies.append(reply(6, ArrayRecord({"0.weight": Array("float32", (1,), "numpy.ndarray", b"junk")}), sound))
    replies.append(reply(7, as_record(base), {"num-examples": float("nan")}))
    arrays, metrics = strategy.aggregate_train(1, replies)
    assert list(arrays) == list(as_record(base)) and metrics["loss"] == 2
    assert all(map(torch.equal, arrays.to_torch_state_dict().values(), expected.weights.values()))
    assert {node: strategy.verdicts[1][node] for node in uploads} == expected.verdicts
    assert [metrics[f"fssl-weight-{node}"] for node in (5, 6, 7)] == [0, 0, 0]
    assert abs(strategy.aggregate_evaluate(1, replies)["loss"] - 2) < 1e-9
    assert strategy.aggregate_train(2, replies[5:])[1]["fssl-accepted"] == 0
print("as the aggregator")
