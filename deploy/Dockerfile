# One image for the scheduler, the workers and the client, so that their versions agree.
# From the repository's root, with your own registry in the name:
#   docker build -f deploy/Dockerfile -t registry.example/daskelm:VERSION .
# Bookworm's OpenSSL 3.0 keeps clear of a fault in Python's TLS that docs/cluster.md describes.
FROM python:3.11-slim-bookworm
COPY pyproject.toml README.md LICENSE /src/
COPY daskelm /src/daskelm
# Dask's dashboard needs bokeh.
RUN pip install --no-cache-dir "/src[delta,holidays,onnx,report,s3,xarray]" "bokeh>=3.1" \
    && useradd --uid 1000 --create-home daskelm
# The kernels are compiled now, and not for the builder's own CPU, or pods on any other would each
# compile them again. This target needs AVX2. On Arm, pass --build-arg CPU=generic.
ARG CPU=x86-64-v3
ENV NUMBA_CACHE_DIR=/var/cache/daskelm NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES=""
RUN daskelm compile && chmod -R a+rwX $NUMBA_CACHE_DIR
COPY deploy/dask.yaml /etc/dask/dask.yaml
USER 1000
WORKDIR /tmp
CMD ["daskelm", "--help"]
