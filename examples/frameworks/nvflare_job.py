"""Only the aggregator differs from an ordinary NVFlare job. With --defense none, it is NVFlare's own."""

import argparse
from pathlib import Path

import torch
from digits_app import task
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

from fssl.nvflare import DefendedAggregator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--defense", default="sentry")
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--sites", type=int, default=4)
parser.add_argument("--transfer", choices=["FULL", "DIFF"], default="FULL")
parser.add_argument("--out", type=Path, default=Path("runs/nvflare"))
options = parser.parse_args()

model, images = task.Net(), options.out.absolute() / "server-images.pt"
images.parent.mkdir(parents=True, exist_ok=True)
torch.save(task.digits(task.SERVER_ROWS)[0], images)
recipe = FedAvgRecipe(
    model=model,
    min_clients=options.sites,
    num_rounds=options.rounds,
    train_script=str(Path(__file__).with_name("nvflare_client.py")),
    train_args=str(options.sites),
    params_transfer_type=options.transfer,
    aggregator=None if options.defense == "none" else DefendedAggregator(model, images, options.defense),
)
run = recipe.execute(SimEnv(num_clients=options.sites, workspace_root=str(options.out.absolute())))
model.load_state_dict(torch.load(Path(run.get_result(), "server/simulate_job/app_server/FL_global_model.pt"))["model"])
print(task.measure(model))
