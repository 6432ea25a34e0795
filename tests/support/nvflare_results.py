"""Run in NVFlare's environment: the aggregator gets hostile results, and must do what `fssl.Aggregator` does."""

import itertools

import torch
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

import fssl

SETTINGS = {"secret": "shared", "defense.steps": 3, "defense.repair_steps": 2}

torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten())
base, images = {name: 2 * tensor for name, tensor in module.state_dict().items()}, torch.rand(8, 3, 8, 8)
changes = {str(n): {k: 0.01 * torch.rand(t.shape) if t.ndim else t for k, t in base.items()} for n in range(6)}
changes["5"]["0.weight"][0] = torch.nan
uploads = {site: {name: base[name] + change[name] for name in base} for site, change in changes.items()}
expected = fssl.Aggregator(module, images, "sentry", SETTINGS).aggregate(base, uploads)

for kind, form in itertools.product(ParamsType, (torch.clone, torch.Tensor.numpy)):
    aggregator, context = fssl.nvflare.DefendedAggregator(module, images, "sentry", SETTINGS), FLContext()
    sent = {s: {n: form(t) for n, t in w.items()} for s, w in (changes if kind == ParamsType.DIFF else uploads).items()}
    for site, params in (sent | {"junk": {"0.weight": "junk"}}).items():
        loss = 1e9 if site == "0" else 2
        aggregator.accept_model(FLModel(kind, params, metrics={"loss": loss}, meta={"client_name": site}))
    context.set_prop(AppConstants.GLOBAL_MODEL, {"weights": {n: form(t) for n, t in base.items()}}, sticky=False)
    aggregator.handle_event(AppEventType.BEFORE_AGGREGATION, context)
    result = aggregator.aggregate_model()
    assert result.params_type == kind and result.metrics["loss"] == 2
    assert type(result.params["0.weight"]) is type(sent["0"]["0.weight"])
    for name, tensor in expected.weights.items():
        torch.testing.assert_close(
            torch.as_tensor(result.params[name]) + base[name] * (kind == ParamsType.DIFF), tensor
        )
    assert {site: aggregator.verdicts[1][site] for site in uploads} == expected.verdicts
    assert not aggregator.verdicts[1]["junk"].accepted
    assert aggregator.aggregate_model().params_type == ParamsType.FULL and not aggregator.verdicts[2]
print("as the aggregator")
