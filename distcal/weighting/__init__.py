"""What is particular to `distcal weights`. Start at `job.py`."""
