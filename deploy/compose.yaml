# docker compose -f deploy/compose.yaml build
# docker compose -f deploy/compose.yaml run --rm sweep
# Inside the Compose network the servers listen on every address. The host sees them on loopback.
x-node: &node
  image: mmd-scale
  pull_policy: never
  environment:
    PREFECT_API_URL: http://prefect:4200/api
    DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT: 120s
  volumes:
    - stores:/stores
    - ../flows:/project/flows:ro
    - ../examples:/project/examples:ro

services:
  prefect:
    <<: *node
    build: { context: .., dockerfile: deploy/Dockerfile }  # the one build, which all services use
    command: prefect server start --host 0.0.0.0 --analytics-off
    environment:
      PREFECT_UI_STATIC_DIRECTORY: /tmp/prefect-ui
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
    volumes: ["prefect:/home/mmd"]
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 30

  scheduler:
    <<: *node
    command: dask scheduler
    ports: ["127.0.0.1:8787:8787"]

  worker:
    <<: *node
    command: dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit 2GiB --no-dashboard
    depends_on: [scheduler]
    deploy: { replicas: 2 }

  sweep:
    <<: *node
    profiles: [run]
    command: >-
      mmd-scale sweep /project/flows/talk_table.toml --out /stores/talk.zarr
      --scheduler tcp://scheduler:8786
    depends_on:
      prefect: { condition: service_healthy }
      worker: { condition: service_started }

volumes:
  prefect:
  stores:
