# One image for the scheduler, the workers and the job, so that their versions agree.
# From the checkout:  docker build -f deploy/Dockerfile -t distcal .

FROM python:3.11-slim-bookworm AS build
ENV UV_COMPILE_BYTECODE=1
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /src
COPY deploy/requirements.txt deploy/
RUN uv venv /opt/distcal
RUN uv pip install --python /opt/distcal --require-hashes -r deploy/requirements.txt
COPY pyproject.toml README.md ./
COPY distcal distcal/
RUN uv pip install --python /opt/distcal --no-deps .
RUN uv pip check --python /opt/distcal

FROM python:3.11-slim-bookworm
RUN useradd --uid 1000 --create-home distcal && install -d -o distcal /data
COPY --from=build /opt/distcal /opt/distcal
ENV PATH=/opt/distcal/bin:$PATH
# The kernels are compiled now, for this kind of processor. `generic` code runs on any.
ARG CPU=generic
ENV NUMBA_CPU_NAME=$CPU
ENV NUMBA_CPU_FEATURES=""
ENV NUMBA_CACHE_DIR=/opt/distcal/compiled
RUN distcal warm
# Only root can write to that cache. Any user can keep what it lacks under /tmp.
ENV XDG_CACHE_HOME=/tmp/cache
# These override Dask's default, with which glibc faults in every array afresh.
ENV MALLOC_MMAP_THRESHOLD_=16777216
ENV MALLOC_TRIM_THRESHOLD_=67108864
USER 1000:1000
WORKDIR /data
CMD ["distcal", "--help"]
