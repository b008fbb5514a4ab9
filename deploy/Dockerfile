# One image for the scheduler, the workers and the client, so that their versions agree.
# From the repository's root: docker build -f deploy/Dockerfile -t daskelm .
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /src/
COPY daskelm /src/daskelm
# Dask's dashboard needs bokeh.
RUN pip install --no-cache-dir /src "bokeh>=3.1" && useradd --uid 1000 --create-home daskelm
COPY deploy/dask.yaml /etc/dask/dask.yaml
USER 1000
WORKDIR /tmp
CMD ["daskelm", "--help"]
