# Two images. `--target breakeven` runs the operator and routers; `--target breakeven-engine` adds
# torch. Dependencies have layers of their own, so a change of the source rebuilds in seconds.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BASE_IMAGE} AS with-python
RUN apt-get update \
    && apt-get install -qq --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt \
    && useradd --uid 65532 --home-dir /tmp --no-log-init breakeven \
    && python3 -m venv /opt/breakeven
ENV PATH=/opt/breakeven/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1

FROM with-python AS requirements
COPY pyproject.toml constraints.txt /
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], sep="\n", file=open("base.txt", "w")); \
print(*project["optional-dependencies"]["engine"], sep="\n", file=open("engine.txt", "w"))'

FROM with-python AS dependencies
# For a mirror, or for torch's CPU build.
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT
COPY --from=requirements /base.txt /engine.txt /constraints.txt /src/
RUN pip install --quiet --constraint /src/constraints.txt --requirement /src/base.txt

FROM dependencies AS engine-dependencies
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT
# Triton compiles a launcher in C at run time. The CUDA libraries come with torch.
RUN apt-get update \
    && apt-get install -qq --yes --no-install-recommends gcc libc6-dev libpython3-dev \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt \
    && pip install --quiet --constraint /src/constraints.txt --requirement /src/engine.txt

FROM with-python AS product
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_CERT
COPY . /src/
RUN pip install --quiet --no-deps --ignore-installed --prefix /product /src

FROM dependencies AS breakeven
COPY --from=product /product /opt/breakeven
USER 65532:65532
ENTRYPOINT ["breakeven"]

FROM engine-dependencies AS breakeven-engine
COPY --from=product /product /opt/breakeven
# GKE mounts the driver here, and leaves it to images to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["breakeven"]
