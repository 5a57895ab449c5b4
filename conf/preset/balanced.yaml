# @package _global_
# The default. It overrides nothing in conf/pipeline.yaml.
preset: balanced
