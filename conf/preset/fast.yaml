# @package _global_
# Smaller crops, fewer keyframes, and a third of the detection passes.
preset: fast
detector:
  size: 288
  turns: false
  interval: 1.5
  max_interval: 8.0
  key_frames: null
  zoom: null
keyframes:
  size: [256, 192]
  memories: 2
  crowd: null  # smaller crops than these lose limbs
  stride: 6
  max_gap: 32
  deformation: 0.7
  change: 0.12
  disagreement: 0.3
tracking:
  doubtful: 0.0
propagate:
  size: [96, 64]
