# Run all shards concurrently on this machine, assigned round-robin to its visible GPUs.
defaults:
  - submitit_local

submitit_folder: ${hydra.sweep.dir}
# One year, because submitit requires a timeout.
timeout_min: 525600
stderr_to_stdout: true
