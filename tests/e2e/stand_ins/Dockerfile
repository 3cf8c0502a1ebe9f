# In place of every NVIDIA image. It builds on ours only so that the tests need no second base image.
ARG GPUWARDEN_IMAGE
FROM ${GPUWARDEN_IMAGE}
USER 0
RUN rm -r /opt/gpuwarden && python -m pip install --quiet --no-cache-dir --only-binary :all: grpcio
COPY bin/ /usr/local/bin/
