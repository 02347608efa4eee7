#!/usr/bin/env bash
# Installs a wheel, then this repository's HEAD by its git URL, in a new environment outside the
# checkout. Each must train the quick start on the fused kernel, built from the installed sources.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m build -q --outdir dist "$checkout"
"${PYTHON:-python3}" -m venv env

train_with() {
  env/bin/python -m pip install -q --no-compile "$2"
  PRCN_CACHE="$scratch/$1-cache" env/bin/prcn fit --config quickstart --run_dir="$1" \
    --trainer.max_epochs=1 --trainer.accelerator=cpu --trainer.enable_progress_bar=false
  grep '"backend": "cpu"' "$1/result.json"
  ls env/lib/*/site-packages/{prcn/ops/cuda/{common.cuh,conv.cu,pool.cu},prcn/configs/mnist/prc.yaml}
  env/bin/python -m pip uninstall -q -y prcn
}

train_with wheel "$(ls dist/*.whl)[quickstart]"
train_with git "git+file://$checkout"
