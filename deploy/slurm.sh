#!/usr/bin/env bash
# A cluster that lasts for one job, with a worker for each task. With distcal's environment active,
# from a folder that every node shares:
#
#   sbatch --ntasks 16 deploy/slurm.sh job.toml [more flags for distcal run]
#
#SBATCH --job-name=distcal
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
set -euo pipefail
job=${1:?Name a job file.}

# These override Dask's default, with which glibc faults in every array afresh.
export MALLOC_MMAP_THRESHOLD_=16777216 MALLOC_TRIM_THRESHOLD_=67108864

private=$(mktemp -d "$PWD/.distcal-XXXXXX")
started=()
stop() {
    for pid in "${started[@]}"; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    rm -rf "$private"
}
trap stop EXIT

# Whoever reaches a Dask port can run code as you, so this job gets a key of its own.
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=distcal \
    -keyout "$private/key.pem" -out "$private/cert.pem"
cluster=(
    --scheduler-file "$private/scheduler.json"
    --tls-ca-file "$private/cert.pem" --tls-cert "$private/cert.pem" --tls-key "$private/key.pem"
)
server=(--protocol tls --no-dashboard --dashboard-address 127.0.0.1:0)

dask scheduler "${cluster[@]}" "${server[@]}" --port 0 &
started=($!)
# Dask's limit leaves room in the task's memory for the scheduler and the client.
srun dask worker "${cluster[@]}" "${server[@]}" --nthreads 1 --death-timeout 300 \
    --memory-limit "$((${SLURM_MEM_PER_CPU:-4096} * 3 / 4))MiB" &
started=($! "${started[@]}")

distcal run --config "$job" "${cluster[@]}" --timeout 300 --reuse "${@:2}"
