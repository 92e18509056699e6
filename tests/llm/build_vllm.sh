#!/bin/bash
# usage: build_vllm.sh DIR. vLLM for the CPU, from its source release: about 10 minutes and 4 GB.
# For AVX2: for AVX-512 its CMake would clone oneDNN from GitHub.
set -euo pipefail
version=0.10.2
sha256=57608f44cf61f5d80fb182c98e06e524cb2925bb528258a7b247c8e43a52d13e
cd "$1"
env=$PWD/env
micromamba create -qy -p "$env" -c conda-forge python=3.11 'pytorch=2.8.0=cpu*' \
  'torchvision=0.23.0=cpu*' libnuma pip 'setuptools>=77,<80' setuptools-scm wheel jinja2 regex packaging
export PATH=$env/bin:$PATH

# `pip download` would build it first, for CUDA.
python - "$version" <<'END'
import re, sys
from urllib import parse, request
from pip._internal.models.index import PyPI
page = f"{PyPI.simple_url}/vllm/"
link = re.search(rf'href="([^"#]*vllm-{sys.argv[1]}\.tar\.gz)', request.urlopen(page).read().decode())
request.urlretrieve(parse.urljoin(page, link[1]), "vllm.tar.gz")
END
echo "$sha256  vllm.tar.gz" | sha256sum --check
tar xzf vllm.tar.gz
cd "vllm-$version"
pip install -q 'cmake>=3.26,<4' -r requirements/common.txt transformers==4.56.1 numba==0.61.2 \
  torch==2.8.0 uvloop 'fastapi<0.117' 'prometheus-fastapi-instrumentator<8'
VLLM_TARGET_DEVICE=cpu VLLM_CPU_DISABLE_AVX512=true MAX_JOBS=$(nproc) CMAKE_BUILD_TYPE=Release \
  CMAKE_PREFIX_PATH=$env CPATH=$env/include LIBRARY_PATH=$env/lib SETUPTOOLS_SCM_PRETEND_VERSION=$version \
  pip install -q --no-deps --no-build-isolation .
pip install -q --no-deps intel_extension_for_pytorch==2.8.0 # or the first request kills the engine
