# docker build -t samestep .    docs/clusters.md has the rest.
# A devel image, as DeepSpeed and torch.compile need its compilers.
ARG BASE=pytorch/pytorch:2.13.0-cuda13.0-cudnn9-devel
FROM ${BASE}

ARG EXTRAS="deepspeed hf s3"
# The scripts then use the image's own torch, and make no .venv.
ENV PYTHON=python PIP_BREAK_SYSTEM_PACKAGES=1
WORKDIR /workspace

# The dependencies first, so that a change to the code does not install them again.
COPY pyproject.toml ./
COPY scripts/install.py scripts/
# hadolint ignore=SC2086
RUN python scripts/install.py --list ${EXTRAS} > requirements.txt \
    && python -m pip install --no-cache-dir --requirement requirements.txt
COPY . .

# The script replaces itself with the launcher, so `docker stop` reaches the ranks.
CMD ["sh", "scripts/run_train_ddp.sh"]
