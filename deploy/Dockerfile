# One image for the scheduler, the workers and the client, so that their versions agree.
# From the repository's root: docker build -f deploy/Dockerfile -t daskelm .
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /src/
COPY daskelm /src/daskelm
# Dask's dashboard needs bokeh.
RUN pip install --no-cache-dir "/src[s3,xarray]" "bokeh>=3.1" && useradd --uid 1000 --create-home daskelm
# Compile the kernels now. Any user may add to the cache, as one on another kind of CPU must.
ENV NUMBA_CACHE_DIR=/var/cache/daskelm
RUN daskelm demo && chmod -R a+rwX $NUMBA_CACHE_DIR
COPY deploy/dask.yaml /etc/dask/dask.yaml
USER 1000
WORKDIR /tmp
CMD ["daskelm", "--help"]
