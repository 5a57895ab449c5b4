"""Build a template bank, and learn the weights κ of Eq. 5."""
