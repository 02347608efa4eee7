#!/usr/bin/env bash
# Tests and measures the CUDA back end with the packages at hand: no network, data set, W&B or
# jsonargparse. A failed step does not stop the later ones, so that one run shows all there is to fix.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
failed=()

step() {
  echo "== $1 (after ${SECONDS}s)"
  "${@:2}" || failed+=("$1")
}

"$python" -c '
import sys, torch
from ops import cuda
problem = cuda.why_unavailable() if torch.cuda.is_available() else "torch sees no GPU"
sys.exit(problem and f"gpu-check cannot run: {problem}")' || exit 1

workers=$("$python" -c 'import xdist; print("-n 6")' 2>/dev/null)
step "shared cases" "$python" -m pytest -q $workers -m gpu tests/ops --ignore tests/ops/test_gpu.py
step "streams, graphs and training" "$python" -m pytest -q tests/ops/test_gpu.py tests/training/test_gpu.py

if command -v compute-sanitizer >/dev/null; then
  # Without torch's caching, each tensor is an allocation of its own, whose bounds the tool knows.
  for tool in memcheck racecheck; do
    step "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=conv_ --kernel-name kns=pool_ \
      --kernel-name kns=invert "$python" -m pytest -q -m gpu tests/ops/test_values.py \
      -k 'test_cases and (plain or 65 or three or full)'
  done
else
  echo "== compute-sanitizer is not installed, so it is left out"
fi

step "benchmark" "$python" train.py bench --device cuda --suite operation steps --rounds 3

echo "== finished after ${SECONDS}s"
if ((${#failed[@]})); then
  printf 'Failed: %s\n' "${failed[@]}"
  exit 1
fi
