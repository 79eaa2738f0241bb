"""Which tests make the quick subset, and the order in which files start."""

from zlib import crc32

# At least one file from each folder. The subset must take under a minute on two cores.
QUICK = [
    "kernels/test_kernels.py",
    "problem/test_corner_cases.py",
    "orders/test_column_steps.py",
    "solvers/test_solvers.py",
    "solvers/test_rake.py",
    "metrics/test_measures.py",
    "calibrators/test_methods.py",
    "calibrators/test_prior.py",
    "storage/test_model_files.py",
    "storage/test_stored_formats.py",
    "execution/test_engines.py",
    "tables/formats/test_other_programs.py",
    "totals/test_saved_targets.py",
    "tables/validation/test_bad_input.py",
    "tables/output/test_replacing.py",
    "report/test_pages.py",
    "job/test_reuse.py",
    "probabilities/test_flattening.py",
    "applying/test_save_model.py",
    "weighting/test_against_r.py",
    "api/test_run_and_verify.py",
    "cli/test_job_files.py",
    "airflow/test_child.py",
    "test_layers.py",
]
MOST_CASES = 6
SLOW_FIXTURES = {"scheduler", "pages"}  # a cluster, and what a browser opens

# Longest first. Processes take whole files, so a long one that starts last would run alone.
LONG = [
    "execution/test_killed_processes.py",
    "test_docs.py",
    "execution/test_dask.py",
    "airflow/test_operators.py",
    "test_real_tables.py",
    "storage/test_urls.py",
    "orders/test_relaxed_orders.py",
    "test_deploy.py",
    "problem/test_invariance.py",
    "execution/test_joining.py",
    "api/test_run_and_verify.py",
    "report/test_pages.py",
    "cli/test_command.py",
]


def quick_among(items):
    """A few cases of each test with no slow fixture. A hash picks them, to vary every parameter."""
    cases = {}
    for item in sorted(items, key=lambda item: crc32(item.name.encode())):
        if SLOW_FIXTURES.isdisjoint(item.fixturenames):
            cases.setdefault(item.function, []).append(item)
    return {item for same_test in cases.values() for item in same_test[:MOST_CASES]}
