FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
# /cache is a volume. It keeps the models, converted weights (/cache/livesub), compiled kernels and, without NATS, sessions.
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TORCHINDUCTOR_CACHE_DIR=/cache/inductor TRITON_CACHE_DIR=/cache/triton
ENV XDG_STATE_HOME=/cache/state
RUN useradd --uid 10001 --create-home livesub && install -d -o livesub -g livesub /cache /tokens
# SRT feeds need the ffmpeg program.
RUN apt-get update && apt-get install -y --no-install-recommends ffmpeg && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
ENTRYPOINT ["livesub"]

# Both images install the dependencies around an empty package first, so a code change reuses that layer.
FROM base AS gpu
# Triton and torch.compile build kernels at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# vLLM pins its own torch, so constraints.txt does not apply.
RUN mkdir -p services/livesub && touch services/livesub/__init__.py && pip install '.[gpu]'
COPY services services
RUN pip install --no-deps --force-reinstall .
USER 10001

FROM base AS cpu
# PyPI's torch for Linux brings gigabytes of CUDA libraries. An index of CPU builds named here avoids them.
ARG TORCH_INDEX_URL=""
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch; \
    fi
RUN mkdir -p services/livesub && touch services/livesub/__init__.py && pip install --constraint constraints.txt .
COPY services services
RUN pip install --no-deps --force-reinstall .
USER 10001
