# The keys of a run. Those that affect masks are in pipeline.yaml, and a preset overrides them.
defaults:
  - pipeline
  - _self_
  - preset: balanced
  - override hydra/help: hvx
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

input: null
output: outputs
device: auto
export: [overlay]
people: null
hide: null
keep: null
hide_region: null
hide_boxes: null
held_objects: null
crop_size: null
crop_mask: null
background: null
choke: null
feather: null
source: null
overwrite: false
fps: null
start: null
end: null
prompts: null
detections: null
revision: null
shard: 0
shards: 1
together: null

corrections:                      # size = the square root of a person's mask area
  min_click_depth_fraction: 0.8   # of a region's maximum depth, for a click to select the region
  override_logit: 0.75            # above it, the model overrides the old masks near a correction
  outline_override_logit: 2.0     # the same for the clicked frame's outline, away from the clicks
  max_shift_fraction: 0.15        # of size: the maximum displacement of an outline or part per step
  min_part_width_fraction: 0.05   # of size: a thinner change is an outline change, not a part
  max_growth_ratio: 1.4           # to a part's initial size; above it, the part is rejected as drift
  search_height_fractions: [0.7, 0.2]  # of the frame height: the scales to try for a new person
  outline_radius_frames: 8        # outlines are recomputed within this distance of a correction
  lost_timeout_seconds: 2.0       # propagation stops after the person is occluded for this long

hydra:
  job:
    name: hvx
    chdir: false
  # A run without -m writes no hydra files.
  output_subdir: null
  run:
    dir: .
  # The microseconds make the directory unique per launch.
  sweep:
    dir: ${output}/.logs/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ""
