"""An ordinary NVFlare client. The last site plants a backdoor."""

import sys

import nvflare.client as flare
from digits_app import task

flare.init()
model, shard = task.Net(), int(flare.get_site_name().removeprefix("site-")) - 1
while flare.is_running():
    model.load_state_dict(flare.receive().params)
    task.train(model, shard, attacker=shard == int(sys.argv[1]) - 1)
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": task.SHARD}))
