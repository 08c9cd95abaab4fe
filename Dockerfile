# Any glibc base with CPython 3.11 to 3.13 and its venv module will do.
ARG BASE=docker.io/library/python:3.11.13-slim-bookworm

FROM ${BASE} AS build
# For builds without the network: pip reads these from the environment.
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS=
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY requirements.txt ./
# Wheels only, so that no compiler is needed on either architecture.
RUN python -m venv /opt/p2pimg \
    && /opt/p2pimg/bin/pip install --only-binary :all: --no-deps --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY p2pimg p2pimg
RUN /opt/p2pimg/bin/pip install --no-deps . \
    && /opt/p2pimg/bin/pip check \
    && /opt/p2pimg/bin/pip uninstall --yes pip setuptools \
    && install -d /empty

FROM ${BASE}
LABEL org.opencontainers.image.title="p2pimg" \
      org.opencontainers.image.description="Peer-to-peer container image distribution" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/p2pimg /opt/p2pimg
COPY --from=build --chown=65532:65532 /empty /var/lib/p2pimg
ENV PATH=/opt/p2pimg/bin:/usr/local/bin:/usr/bin:/bin P2PIMG_DATA_DIR=/var/lib/p2pimg PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 5050 5051 5052
ENTRYPOINT ["p2pimg"]
CMD ["serve"]
