#!/usr/bin/env bash
# Runs the tests on every supported torch, each in its own .venv-*.
#
#   tools/test_versions.sh [2.11.0 ...]
set -uo pipefail
cd "$(dirname "$0")/.."

[ $# -gt 0 ] || set -- 2.11.0 2.12.0 2.13.0 2.14.0 2.15.0 2.16.0
failed=()
for version in "$@"; do
    echo "== torch $version"
    make test TORCH="torch==$version" VENV=".venv-$version" || failed+=("$version")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "failed on torch ${failed[*]}"
    exit 1
fi
echo "passed on torch $*"
