#!/usr/bin/env bash
# Runs the CPU tests on another release of torch: scripts/check_torch.sh 2.16 [PYTEST_ARGUMENTS]
# The CUDA tests are left out, since the stand-in needs the torch in constraints.txt.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:?usage: scripts/check_torch.sh VERSION [PYTEST_ARGUMENTS]}
venv=build/torch-$version
python3 -m venv "$venv"
# A later CuPy, which kvikio brings, leads pip to another cuBLAS than torch 2.16's.
"$venv/bin/pip" install --quiet "torch==$version.*" 'cupy-cuda13x<14.2' --editable '.[test]'
"$venv/bin/pytest" --numprocesses 2 -m "not cuda" "${@:2}"
