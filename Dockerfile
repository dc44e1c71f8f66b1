# One image for the coordinator, the sidecar and the dashboard. docs/deploy.md explains it.

# Any image with sh, flock and Python 3.10 or later, with its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# More to install, such as the ranks' NCCL release for mint=coordinator.
ARG PACKAGES=""
COPY . /source
# A private index goes in `--secret id=pip,src=pip.conf`, so that no layer keeps its password.
RUN --mount=type=secret,id=pip,target=/etc/pip.conf \
    python3 -m venv /opt/meshgate \
    && /opt/meshgate/bin/pip uninstall --yes setuptools \
    && /opt/meshgate/bin/pip install --no-cache-dir '/source[coordinator,etcd]' ${PACKAGES} \
    && /opt/meshgate/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/meshgate /opt/meshgate
# A new Docker volume takes its owner from the folder that it is mounted on.
RUN echo 'meshgate:x:65532:65532::/var/lib/meshgate:/bin/false' >>/etc/passwd \
    && echo 'meshgate:x:65532:' >>/etc/group \
    && install -d -o 65532 -g 65532 /var/lib/meshgate /etc/meshgate
ENV PATH=/opt/meshgate/bin:${PATH} PYTHONUNBUFFERED=1
# By number, which is the only form that Kubernetes' runAsNonRoot can check.
USER 65532:65532
WORKDIR /var/lib/meshgate
# gRPC, probes and metrics, the dashboard.
EXPOSE 29600 29601 29680
# On this address it refuses to start until it is given TLS and tokens.
CMD ["meshgate-coordinator", "--listen", "0.0.0.0:29600"]
