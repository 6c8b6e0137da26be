# prefect --no-prompt deploy --all --prefect-file deploy/prefect.yaml
# The flows come from the installed package. MMD_SCALE_CONFIGS and MMD_SCALE_STORES are folders
# or URLs that the worker can reach, and are read when you deploy.
name: mmd-scale
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "."

deployments:
  - name: nightly-sweep
    entrypoint: mmd_scale.flows.sweep
    work_pool: { name: mmd-scale }
    schedules: [{ cron: "0 2 * * *" }]
    concurrency_limit: 1
    parameters:
      config: "{{ $MMD_SCALE_CONFIGS }}/talk_table.toml"
      out: "{{ $MMD_SCALE_STORES }}/sweep.zarr"

  - name: hourly-refit
    entrypoint: mmd_scale.flows.refit
    work_pool: { name: mmd-scale }
    schedules: [{ cron: "0 * * * *" }]
    concurrency_limit: 1
    parameters:
      config: "{{ $MMD_SCALE_CONFIGS }}/flights_refit.toml"
      out: "{{ $MMD_SCALE_STORES }}/history.zarr"
