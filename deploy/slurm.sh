#!/usr/bin/env bash
# A cluster that lasts for one job, with a worker for each task. With distcal's environment active,
# from a folder that every node shares:
#
#   sbatch --ntasks 16 deploy/slurm.sh job.toml [more flags for distcal job]
#
# To choose the network that Dask listens on, set DISTCAL_INTERFACE, as to ib0.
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
export DASK_LOGGING__DISTRIBUTED=${DASK_LOGGING__DISTRIBUTED:-warning}

# A job that was killed outright has left its folder. Slurm knows which jobs still run.
stem=$PWD/.distcal-${SLURM_CLUSTER_NAME:-slurm}
id=${SLURM_JOB_ID:-0}
earlier=("$stem".*.??????)
if [ -e "${earlier[0]}" ] && running=$(squeue --all --me --noheader --format %A); then
    for folder in "${earlier[@]}"; do
        owner=${folder#"$stem".}
        owner=${owner%.*}
        if [ -O "$folder" ] && { [ "$owner" = "$id" ] || ! grep -qxF "$owner" <<<"$running"; }; then
            rm -rf "$folder"
        fi
    done
fi

private=$(mktemp -d "$stem.$id.XXXXXX")
stop() {
    if [ -n "${workers:-}" ]; then
        exec 3>&-
        wait "$workers" || true
    fi
    if [ -n "${scheduler:-}" ]; then
        kill "$scheduler" 2>/dev/null || true
        wait "$scheduler" || true
    fi
    rm -rf "$private"
}
trap stop EXIT

# Whoever reaches a Dask port can run code as you, so this job gets a key of its own.
said=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
    -subj /CN=distcal -keyout "$private/key.pem" -out "$private/cert.pem" 2>&1) ||
    { echo "$said" >&2 && exit 1; }
cluster=(
    --scheduler-file "$private/scheduler.json"
    --tls-ca-file "$private/cert.pem" --tls-cert "$private/cert.pem" --tls-key "$private/key.pem"
)
server=(--protocol tls --no-dashboard --dashboard-address 127.0.0.1:0)
host=() interface=()
if [ -n "${DISTCAL_INTERFACE:-}" ]; then # With TLS, Dask's scheduler refuses --interface.
    address='import sys, distributed.utils as u; print(u.get_ip_interface(sys.argv[1]))'
    host=(--host "$(python -c "$address" "$DISTCAL_INTERFACE")")
    interface=(--interface "$DISTCAL_INTERFACE")
fi

dask scheduler "${cluster[@]}" "${server[@]}" "${host[@]}" --port 0 &
scheduler=$!

# Each task stops its worker when its input ends, which `stop` brings about by closing descriptor 3.
# Killing srun would cancel the step, and Slurm logs that as an error.
# shellcheck disable=SC2016
task='"$@" & cat >/dev/null; kill $! 2>/dev/null; wait'
# Dask's limit leaves room in the task's memory for the scheduler and the client.
exec 3> >(exec srun --input all sh -c "$task" worker \
    dask worker "${cluster[@]}" "${server[@]}" "${interface[@]}" --nthreads 1 --death-timeout 300 \
    --memory-limit "$((${SLURM_MEM_PER_CPU:-4096} * 3 / 4))MiB")
workers=$!

distcal job "$job" "${cluster[@]}" --timeout 300 "${@:2}" 3>&-
