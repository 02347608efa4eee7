#!/usr/bin/env bash
# Tests and measures the CUDA back end with the packages at hand: no network, data set, W&B or
# jsonargparse. A failed step does not stop the others, so one run shows all there is to fix.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -c '
import sys, torch
from prcn.ops import cuda
problem = cuda.why_unavailable() if torch.cuda.is_available() else "torch sees no GPU"
sys.exit(problem and f"gpu-check cannot run: {problem}")' || exit 1

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

step() {
  "${@:2}" >"$logs/$1" 2>&1 || echo "Failed: $1" >>"$logs/failures"
  printf '== %s, done after %ss\n%s\n' "$1" "$SECONDS" "$(cat "$logs/$1")"
}

# The checks mostly wait for compilers, so they run side by side. The benchmark runs alone.
pytest=("$python" -m pytest -q -m gpu -p no:cacheprovider)
workers=$("$python" -c 'import xdist; print("-n 4")' 2>/dev/null)
step "shared cases" "${pytest[@]}" $workers tests/ops --ignore tests/ops/test_gpu.py &
step "streams and graphs" "${pytest[@]}" tests/ops/test_gpu.py &
step "training" "${pytest[@]}" tests/training/test_gpu.py &
if command -v compute-sanitizer >/dev/null; then
  # Without torch's caching, each tensor is an allocation of its own, whose bounds the tool knows.
  for tool in memcheck racecheck; do
    step "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=conv_ --kernel-name kns=pool_ \
      --kernel-name kns=invert "${pytest[@]}" tests/ops/test_values.py \
      -k 'test_cases and (plain or 65 or three or full)' &
  done
else
  echo "== compute-sanitizer is not installed, so it is left out"
fi
wait

step "benchmark" "$python" train.py bench --device cuda --suite operation steps --rounds 5
if [ -e "$logs/failures" ]; then
  cat "$logs/failures"
  exit 1
fi
