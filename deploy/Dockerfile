# From the repository's root:
#   docker build -f deploy/Dockerfile -t fssl:cpu .
#   docker build -f deploy/Dockerfile -t fssl:cuda --build-arg TORCH=cu130 .
FROM python:3.12-slim AS build
# PyTorch's name for a build: cpu, cu130, or cu126 for cards older than Turing. CUDA wheels bring their own libraries.
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/fssl
RUN /opt/fssl/bin/pip install torch torchvision --index-url https://download.pytorch.org/whl/$TORCH
COPY . /source
RUN /opt/fssl/bin/pip install /source

FROM python:3.12-slim
COPY --from=build /opt/fssl /opt/fssl
RUN useradd --uid 10001 --home-dir /srv/fssl fssl && install -d -o fssl -g fssl /srv/fssl /srv/fssl/run
# A test bed runs as the owner of its folders, who has no name or home in the image.
ENV PATH=/opt/fssl/bin:$PATH USER=fssl XDG_CACHE_HOME=/tmp/cache
USER 10001
WORKDIR /srv/fssl
EXPOSE 50051
CMD ["fssl", "--help"]
