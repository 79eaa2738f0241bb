"""The job of `apply`: a saved map or a fitted calibrator, applied to any rows."""
