# docker build -t formwork .                     for NVIDIA GPUs
# docker build -t formwork:cpu --target cpu .
#
# PyTorch's CUDA wheels carry their own CUDA libraries, so both targets share one small base.

FROM debian:bookworm-slim AS base
# The fused CPU layers and Triton compile C on first start, so the compiler stays in the image.
# wget is for the health check, and for KubeRay's probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3 python3-dev wget \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/formwork/bin:$PATH

FROM base AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/formwork
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./

# PyTorch gets a layer of its own, which a change to the source does not rebuild.
FROM build AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY . ./
ARG EXTRAS=""
# xgrammar brings Triton, a gigabyte that only a GPU uses.
RUN pip install --constraint constraints.txt ".[ocr${EXTRAS:+,$EXTRAS}]" && pip uninstall --yes triton

FROM build AS build-cuda
RUN pip install --constraint constraints.txt torch
COPY . ./
ARG EXTRAS=""
RUN pip install --constraint constraints.txt ".[ocr${EXTRAS:+,$EXTRAS}]"

FROM base AS runtime
# A login shell, which KubeRay uses, resets PATH.
RUN useradd --uid 10001 --create-home formwork \
    && install --directory --owner formwork /cache \
    && echo 'PATH=/opt/formwork/bin:$PATH' > /etc/profile.d/formwork.sh
USER 10001
WORKDIR /home/formwork
ENV FORMWORK_HOST=0.0.0.0 \
    FORMWORK_PORT=8000 \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
EXPOSE 8000
# The start period leaves time to download a model.
HEALTHCHECK --interval=15s --timeout=5s --start-period=15m \
    CMD wget --quiet --no-proxy --output-document=- "http://127.0.0.1:$FORMWORK_PORT/health" || exit 1
ENTRYPOINT ["formwork"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/formwork /opt/formwork

FROM runtime AS cuda
# Some platforms mount the driver's libraries here and leave the loader's cache alone.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/formwork /opt/formwork
