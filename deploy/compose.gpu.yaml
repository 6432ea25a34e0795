# The same bed on an NVIDIA GPU, which all parties share. It needs the NVIDIA Container Toolkit.
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
x-gpu: &gpu
  image: fssl:cuda
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  certs:
    image: fssl:cuda
    build:
      args: {TORCH: cu130}
  status:
    image: fssl:cuda
  server: *gpu
  honest-1: *gpu
  honest-2: *gpu
  honest-3: *gpu
  honest-4: *gpu
  honest-5: *gpu
  attacker-1: *gpu
  attacker-2: *gpu
