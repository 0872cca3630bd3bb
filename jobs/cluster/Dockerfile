# From the checkout: docker build -f jobs/cluster/Dockerfile -t framebank .
FROM python:3.12-slim

# torch's wheels hold CUDA, and PyAV's FFmpeg. NVDEC needs the driver's video library too.
# GKE only mounts the driver, at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/

# KubeRay's health probes call wget, and the install compiles the CPU kernel.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
# faiss-gpu works without a GPU too. It exists for x86-64 alone; elsewhere pass --build-arg FAISS=cpu.
ARG FAISS=gpu
RUN if [ "$FAISS" = gpu ]; then PIP_NO_CACHE_DIR=1 /src/scripts/faiss-gpu.sh; fi
# kuberay.yaml names this release of Ray.
RUN pip install --no-cache-dir "/src[buckets,screen]" "ray[default]==2.61.0" && rm -rf /src

# Ray probes cloud metadata addresses unless HOME holds a cluster config.
RUN useradd --create-home --uid 1000 framebank && echo '{}' >/home/framebank/ray_bootstrap_config.yaml
# Not earlier: the install would make this folder, and it would stay root's.
ENV HOME=/home/framebank
USER 1000
WORKDIR /home/framebank

# The image holds these models' weights, so that nodes need neither a shared disk nor the publisher.
# For `--text speech`, pass --build-arg MODELS="clip-vit-b32 speech".
ARG MODELS=clip-vit-b32
RUN for model in $MODELS; do framebank models pull "$model" || exit; done
CMD ["framebank", "--help"]
