# @package _global_
# A larger SAM, larger crops, and a lower uncertainty threshold for adding keyframes.
preset: best
detector:
  size: 544
keyframes:
  model: facebook/sam2.1-hiera-small
  size: [576, 448]
  crowd_scale: 0.67
  max_gap: 8
  easy: 0.9
  disagreement: 0.06
propagate:
  size: [192, 128]
