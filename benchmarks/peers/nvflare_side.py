"""Rounds with no training in NVFlare's simulator, with a process for each site. It writes their starts as JSON."""

import json
import sys
import time
from pathlib import Path


def job(model, clients, rounds):
    from nvflare.app_common.np.recipes.fedavg import NumpyFedAvgRecipe
    from nvflare.recipe import SimEnv

    recipe = NumpyFedAvgRecipe(
        initial_ckpt=model,
        min_clients=int(clients),
        num_rounds=int(rounds),
        train_script=__file__,
        train_args=f"site {model}",
    )
    recipe.execute(SimEnv(num_clients=int(clients), workspace_root=str(Path(model).with_name("nvflare"))))


def site(model):
    import nvflare.client as flare

    flare.init()
    starts = []
    while flare.is_running():
        received = flare.receive()
        if flare.get_site_name() == "site-1":
            starts.append(time.time())
            Path(model).with_suffix(".json").write_text(json.dumps(starts))
        flare.send(flare.FLModel(params=received.params, meta={"NUM_STEPS_CURRENT_ROUND": 1}))


if __name__ == "__main__":
    {"job": job, "site": site}[sys.argv[1]](*sys.argv[2:])
