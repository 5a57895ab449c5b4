"""The review page: `python -m hvx.review` serves it, and `export=review` writes an offline copy."""
