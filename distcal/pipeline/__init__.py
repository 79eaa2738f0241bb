"""The stages of a job. `stages` shows them in order."""
