#!/usr/bin/env bash
# Builds in place, then runs every GPU test and benchmark, in under 10 minutes and with no network.
#
#   scripts/gpu_check.sh OUT_DIR
#
# OUT_DIR gets a log for each stage, the plots, and summary.txt. A stage that fails doesn't stop the others,
# but makes the exit status 1. Set OFFLOAD_DIR to a folder on the drive to test, and PYTHON to the interpreter.
set -uo pipefail

if [ $# -ne 1 ] || [[ $1 == -* ]]; then
  echo "usage: $0 OUT_DIR" >&2
  exit 2
fi
mkdir -p "$1" && out=$(realpath "$1") && : >"$out/summary.txt" || exit 2
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-python3}
deadline=570
failed=0
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export OFFLOAD_DIR=${OFFLOAD_DIR:-$PWD/build/scratch}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
# The home directory and site-packages may be read-only.
export MPLCONFIGDIR=$PWD/build/matplotlib

# stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$2 began=$SECONDS result=ok status
  shift 2
  limit=$((limit < deadline - began ? limit : deadline - began))
  if [ "$limit" -le 0 ]; then
    result="FAILED: no time left"
  else
    timeout --kill-after=5 "$limit" "$@" >"$out/$name.log" 2>&1 </dev/null &
    # `timeout` has a process group of its own, which Ctrl-C doesn't reach.
    trap 'kill $!; exit 130' INT TERM
    wait $!
    status=$?
    case $status in
      0) ;;
      124) result="FAILED: over $limit s" ;;
      *) result="FAILED: status $status" ;;
    esac
  fi
  [ "$result" = ok ] || failed=1
  printf '%-20s %4d s  %s\n' "$name" $((SECONDS - began)) "$result" | tee -a "$out/summary.txt"
}

# Without a GPU the other stages would fall back to the CPU or the stand-in, and pass.
stage gpu 60 "$python" -c '
import torch
print("torch", torch.__version__, "CUDA", torch.version.cuda)
print(torch.cuda.get_device_properties(0))'
stage build 120 "$python" setup.py egg_info build_ext --inplace
stage tests 200 "$python" -m pytest -m cuda -ra --timeout=60 -p no:cacheprovider
# The most telling come first, in case time runs out.
stage long-context 120 "$python" benchmarks/long_context_gpu.py --rounds 3
stage bench-io 60 "$python" -m offload bench io --device cuda --rounds 6 --plot "$out/io.png"
stage bench-transformer 100 "$python" -m offload bench train --device cuda --dtype bfloat16 --rounds 3 \
  --batch 1 --length 8192 --width 512 --layers 12 --plot "$out/transformer.png"
stage bench-cnn 80 "$python" -m offload bench train --device cuda --model cnn --rounds 3 --plot "$out/cnn.png"
stage hook-time 45 "$python" benchmarks/hook_time.py --device cuda --tensors 200 --rounds 6
stage demo 45 "$python" -m offload demo
stage cifar-cnn 30 "$python" examples/cifar_cnn.py

exit $failed
