"""What each inspecting defense costs for one upload, on one thread and 100 images of 32 pixels.

python benchmarks/inspection.py [ENCODER]
"""

import sys
import time

import torch

from fssl_common import devices
from fssl_common.plan import ModelSettings, Plan
from fssl_common.tasks import task_of
from fssl_server.defenses.eminspector import EmInspector
from fssl_server.defenses.triggerscan import TriggerScan
from fssl_server.round import Round, Upload

device = devices.pick_device("auto", threads=1)
task = task_of(Plan(model=ModelSettings(encoder=sys.argv[1] if sys.argv[1:] else "small-cnn")))
network, images = task.make_network(device), torch.randint(256, (100, 3, 32, 32), dtype=torch.uint8, device=device)
base, uploads = network.snapshot(), [Upload("only", task.make_network(device).snapshot())]
for defense in (EmInspector(), TriggerScan()):
    started = time.perf_counter()
    defense.aggregate(Round(1, base, uploads, torch.ones(1), images, network, task, ""))
    print(f"{type(defense).__name__} on {devices.describe(device)}: {time.perf_counter() - started:.2f} s")
