# docker build -f deploy/Dockerfile -t mmd-scale .
FROM python:3.11-slim

COPY pyproject.toml README.md constraints.txt /source/
COPY mmd_scale /source/mmd_scale
RUN pip install --no-cache-dir -c /source/constraints.txt "/source[s3]" \
    && rm -r /source \
    && useradd --uid 1000 --create-home mmd \
    && install -d -o mmd /stores

ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS=false \
    PREFECT_UI_STATIC_DIRECTORY=/tmp/prefect-ui \
    NUMBA_CACHE_DIR=/tmp/numba

USER 1000
WORKDIR /home/mmd
CMD ["mmd-scale", "--help"]
