# A cluster on one machine. The folder that you are in is /data to every container, and holds
# job.toml. Whoever reaches a Dask port can run code, so none is published.
#
#   export COMPOSE_FILE=path/to/deploy/compose.yaml DISTCAL_USER="$(id -u):$(id -g)"
#   docker compose up --detach --scale worker=4
#   docker compose run --rm --no-deps job
#   docker compose down
#
# Without --no-deps, `run` brings the workers back to the `replicas` below.

name: distcal

x-distcal: &distcal
  image: distcal
  pull_policy: never # Build it first: see the Dockerfile.
  init: true
  user: ${DISTCAL_USER:-1000:1000}
  volumes:
    - ${PWD}:/data

services:
  scheduler:
    <<: *distcal
    command: dask scheduler --port 8786 --no-dashboard
    restart: unless-stopped

  worker:
    <<: *distcal
    command: dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit 3GB --no-dashboard
    restart: unless-stopped
    depends_on: [scheduler]
    deploy:
      replicas: 2

  job:
    <<: *distcal
    command: distcal job /data/job.toml --scheduler tcp://scheduler:8786
    depends_on: [worker]
    profiles: [job]
