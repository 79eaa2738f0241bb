"""Results as people read them: figures in words, and pages that stand alone."""
