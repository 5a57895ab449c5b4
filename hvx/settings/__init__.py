"""Typed settings of the pipeline and of corrections. Their values are in conf/."""
