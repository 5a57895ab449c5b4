# One Slurm job for each shard. Override any key as hydra.launcher.<key>=...
defaults:
  - submitit_slurm

submitit_folder: ${hydra.sweep.dir}
partition: null
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
timeout_min: 240
# submitit requeues only if this is above 0. A requeued job resumes from its last chunk.
max_num_timeout: 100
# Slurm often preempts a job without the signal that makes submitit requeue it. Slurm must then
# requeue the job, which some clusters do only with this parameter.
additional_parameters:
  requeue: true
stderr_to_stdout: true
