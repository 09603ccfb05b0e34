#!/usr/bin/env bash
# Runs the CUDA tests and benchmarks from the checkout, on a machine with a GPU. Needs no network:
# it uses the torch, pytest, pytest-xdist, hypothesis and transformers that `python3` already has.
#
#   tools/gpu.sh [tests] [zoo] [faults] [sweep] [speed]      (default: all of them)
set -uo pipefail
cd "$(dirname "$0")/.."
jobs=${JOBS:-8}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")' || exit 2
# Installed, rather than only on the path, so that `import torch` finds the entry point.
mkdir "$scratch/source" && cp -r acccheck pyproject.toml README.md "$scratch/source"
python3 -m pip install -q --no-index --no-deps --no-build-isolation --target "$scratch/site" \
    "$scratch/source" || exit 2
export PYTHONPATH="$scratch/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export ACCCHECK_DIR=${ACCCHECK_DIR:-$scratch/debug} TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1

run() {
    case $1 in
        tests) python3 -m pytest -q -m "cuda or gpu" -n "$jobs" --tb=short ;;
        zoo) python3 -m benchmarks.zoo --backend cuda --library --jobs "$jobs" ;;
        faults) python3 -m benchmarks.faults --backend cuda --jobs "$jobs" ;;
        sweep) python3 -m acccheck sweep --device cuda --jobs "$jobs" --out "$ACCCHECK_DIR/sweep" ;;
        speed) python3 -m benchmarks.speed --device cuda ;;
        *) echo "unknown part: $1" >&2; return 2 ;;
    esac
}

[ $# -gt 0 ] || set -- tests zoo faults sweep speed
status=0
for part in "$@"; do
    echo "== $part"
    run "$part" || status=1
done
exit $status
