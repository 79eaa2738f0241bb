"""The stages of `distcal weights`, which `stages.py` puts in order."""
