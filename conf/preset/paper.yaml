# @package _global_
# Niebles, Han and Fei-Fei's system: the detector is the only network.
preset: paper
detector:
  size: 384
  turns: false
  zoom: null
  interval: 0.08
keyframes:
  model: null
tracking:
  doubtful: 0.0
propagate:
  learned: false
  rigid: true
  iterations: 5
  color: 4.0
  color_memory: 30.0
  trust: 0.0
  motion: 0.7
level_set:
  width_pixels: 1.5
  magnitude: 0.12
  direction: 0.3
  step_size: 2.0
smooth:
  iterations: 4
  messages: 0.1
  tolerance_pixels: 0.01
edges: 0.0
