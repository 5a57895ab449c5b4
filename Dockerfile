# For CUDA:  docker build -t hvx .
# For CPU:   docker build -t hvx --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
#
# torch's wheels hold the CUDA libraries, so one small base serves both.
FROM python:3.14-slim-trixie

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# A layer of its own: torch is gigabytes, and changes less often than hvx.
ARG TORCH_INDEX=""
# The lock file is read as constraints, so that the CPU build skips the CUDA libraries in it. Only
# torch and torchvision come from TORCH_INDEX, which may lack the locked versions of the rest.
COPY requirements.lock /src/
RUN pip install -c /src/requirements.lock ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
        --no-deps torch torchvision \
    && pip install -c /src/requirements.lock torch torchvision

COPY pyproject.toml README.md LICENSE /src/
COPY conf /src/conf
COPY hvx /src/hvx
# The folders are open to every user, so that `docker run --user` works.
RUN pip install -c /src/requirements.lock /src \
    && useradd --create-home --uid 1000 hvx \
    && install -d -m 1777 /data /weights

# torch asks for the user's name, which an id given with --user does not have.
ENV HF_HOME=/weights TORCH_HOME=/weights/torch USER=hvx
USER 1000
WORKDIR /data
ENTRYPOINT ["hvx"]
CMD ["--help"]
