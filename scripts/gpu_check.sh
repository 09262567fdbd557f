#!/usr/bin/env bash
# Builds in place, then runs the GPU tests and benchmarks, in under 10 minutes and with no network.
#
#   scripts/gpu_check.sh [--only STAGE]... [--toy] OUT_DIR
#
# OUT_DIR gets summary.txt with the figures, five logs and two plots. A stage that fails doesn't stop the others,
# but makes the exit status 1. --toy runs at tiny sizes, to test this script. Set OFFLOAD_DIR to a folder on the
# drive to test, and PYTHON to the interpreter.
set -uo pipefail

# All stages end within this many seconds of the start.
deadline=580
# Each stage's name, the seconds that are set aside for it, and its log. A stage may also use what those before
# it have left, which is why the tests come late. An optional stage runs only if its seconds are left.
stages=(
  # These have 290 seconds between them, so the main figures come within five minutes.
  "build 40 build"
  "readme 45 training"
  "disk 25 benchmarks"
  "compare-ram 110 long-context"
  "compare-disk 70 long-context"

  "finetune 40 training"
  "weights 45 long-context"
  "gpudirect 20 training"
  "longest 60 long-context"
  "hook-time 15 benchmarks"
  "tests 100 tests"
  "bench-train 60 benchmarks optional"
  "compare-64k 130 long-context optional"
)
names=$(printf '%s\n' "${stages[@]}" | cut -d' ' -f1 | xargs)

usage() {
  echo "usage: $0 [--only STAGE]... [--toy] OUT_DIR; the stages are $names" >&2
  exit 2
}

only="" toy="" out=""
while [ $# -gt 0 ]; do
  case $1 in
    --only) [[ $# -gt 1 && " $names " == *" $2 "* ]] || usage; only+=" $2 "; shift ;;
    --toy) toy=1 ;;
    -*) usage ;;
    *) [ -z "$out" ] || usage; out=$1 ;;
  esac
  shift
done
[ -n "$out" ] || usage
mkdir -p "$out" && out=$(realpath "$out") || exit 2
# A rerun of some stages adds to what is there.
[ -n "$only" ] || rm -f "$out"/{summary.txt,{build,tests,training,long-context,benchmarks}.log}
if [ -n "${OFFLOAD_DIR:-}" ]; then OFFLOAD_DIR=$(realpath -m "$OFFLOAD_DIR"); fi
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export OFFLOAD_DIR=${OFFLOAD_DIR:-$PWD/build/scratch}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
# The home directory and site-packages may be read-only.
export MPLCONFIGDIR=$PWD/build/matplotlib TRITON_CACHE_DIR=$PWD/build/triton
mkdir -p "$OFFLOAD_DIR" && work=$(mktemp -d "$OFFLOAD_DIR/gpu-check-XXXXXX") || exit 2
trap 'rm -rf "$work"' EXIT
free_gib=$(($(df --output=avail -k "$OFFLOAD_DIR" | tail -1) >> 20))
ulimit -c 0

# Prints its first argument, or with --toy its second.
sized() { if [ -n "$toy" ]; then echo "$2"; else echo "$1"; fi; }

has() { "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"; }

is_chosen() { [[ -z $only || $only == *" $1 "* ]]; }

# How check_gpudirect.py says that this machine lacks something. That is no failure.
unavailable=3

# What a stage prints through this goes to summary.txt as well as to its log.
figures() { tee -a "$work/figures"; }

# Runs a case of benchmarks/cases.py.
compare() {
  OFFLOAD_MIN_BYTES=$(sized 256KiB 0) "$python" -m benchmarks.training "$@" \
    $(sized "" "--rounds 1 --length 64 --layers 4 --width 128") | figures
}

# SmolLM2's architecture in bfloat16, with torch's default kernels, against plain PyTorch's losses.
finetune() {
  OFFLOAD_MIN_BYTES=$(sized 256KiB 0) "$python" examples/finetune_smollm2.py "$@" \
    --random-weights --dtype bfloat16 --default-kernels \
    $(sized "--length 2048 --steps 4" "--length 8 --steps 2 --layers 4")
}

run_stage() {
  local options=()
  case $1 in
    build)
      MAX_JOBS=$(nproc) "$python" setup.py --quiet egg_info build_ext --inplace ;;
    tests)
      if [ -z "$toy" ] && has xdist; then options=(-n 6); fi
      has hypothesis || options+=($(grep -rl '^from hypothesis' tests --include='*.py' | sed 's/^/--ignore=/'))
      # A file that can't be imported must not cost the results of all the others.
      PYTEST_TIMEOUT=90 "$python" -m pytest -m cuda -ra --tb=short --continue-on-collection-errors \
        -p no:cacheprovider --basetemp="$work/pytest" "${options[@]}" \
        $(sized tests tests/storage/test_cuda_orderings.py) ;;
    gpudirect)
      if [ ! -e /etc/cufile.json ]; then
        export CUFILE_ENV_PATH_JSON=${CUFILE_ENV_PATH_JSON:-$PWD/tests/harness/standin/cufile/cufile.json}
      fi
      "$python" scripts/check_gpudirect.py | figures ;;
    readme)
      finetune --memory 20GiB --recompute auto ;;
    finetune)
      finetune --lora 16 --recompute auto --tile $(sized 512 4) --stream-weights ;;
    disk)
      if has matplotlib; then options=(--plot "$out/io.png"); fi
      "$python" -m offload bench io --device cuda --backend native "${options[@]}" \
        $(sized "--rounds 2 --size 2MiB --size 128MiB" "--rounds 1 --size 16MiB") | figures ;;
    compare-ram)
      # Each variant is a process, so with --toy it takes one of each kind.
      compare gpu-ram $(sized "" "--variant checkpoint+transformers-offload --variant recompute=all,host=enough") ;;
    compare-disk)
      # To hide, this needs about 15 GB/s. It is kept short, so that it ends in time on a slow disk too.
      compare gpu-disk --variant checkpoint --variant recompute=all_but_attention --layers 8 --rounds 1 ;;
    compare-64k)
      compare gpu-ram --length 65536 --rounds 2 --variant checkpoint --variant checkpoint+transformers-offload \
        --variant recompute=all_but_attention,tile=true,host=enough \
        --variant recompute=all_but_attention,tile_layers=true,host=enough ;;
    weights)
      compare gpu-weights $(sized "--rounds 2" "--variant recompute=all --variant recompute=all,stream_weights=true") ;;
    longest)
      "$python" -m benchmarks.longest_context $(sized "--seconds 50" "--toy") | figures ;;
    bench-train)
      if has matplotlib; then options=(--plot "$out/train.png"); fi
      "$python" -m offload bench train --device cuda "${options[@]}" \
        $(sized "--dtype bfloat16 --rounds 3 --batch 1 --length $((free_gib < 20 ? 2048 : 8192)) --width 512" \
          "--rounds 1 --batch 1 --length 64 --width 64 --layers 2 --variant plain --variant offload") ;;
    hook-time)
      "$python" -m benchmarks.hook_time --device cuda $(sized "--tensors 200 --rounds 4" "--tensors 5 --rounds 1") ;;
  esac
}

# Ctrl-C makes pytest print the failures so far. A process that is stuck then prints its threads' tracebacks.
stop_after() {
  local seconds=$1 group=$2
  sleep $((seconds - 6)) && touch "$work/late" && kill -INT -- "-$group"
  sleep 4 && kill -ABRT -- "-$group"
  sleep 2 && kill -KILL -- "-$group"
}

# Without a GPU the stages would fall back to the CPU or the stand-in, and pass.
"$python" -c 'import torch; print("torch", torch.__version__, torch.cuda.get_device_properties(0))' \
  >>"$out/summary.txt" 2>&1 || { tail -1 "$out/summary.txt" >&2; exit 1; }
echo "$free_gib GiB free in $OFFLOAD_DIR" | tee -a "$out/summary.txt"

conclude() { printf '%-14s %4d s  %s\n' "$name" $((SECONDS - began)) "$1" | tee -a "$out/summary.txt"; }

set_aside=0
for stage in "${stages[@]}"; do
  read -r name seconds _ optional <<<"$stage"
  if is_chosen "$name" && [ -z "$optional" ]; then set_aside=$((set_aside + seconds)); fi
done

failed=0
for stage in "${stages[@]}"; do
  read -r name seconds log optional <<<"$stage"
  is_chosen "$name" || continue
  [ -n "$optional" ] || set_aside=$((set_aside - seconds))
  limit=$((deadline - SECONDS - set_aside))
  limit=$(sized $((limit > 10 ? limit : 10)) 300) # The stand-in is slow.
  began=$SECONDS
  # With --toy, an optional stage would only repeat what others and the tests have run.
  if [[ -n $optional && ($limit -lt $seconds || (-n $toy && -z $only)) ]]; then
    conclude "skipped: needs $seconds s at full size; try --only $name"
    continue
  fi
  rm -f "$work/late" "$work/figures"
  echo "== $name" >>"$out/$log.log"
  set -m # Each job gets a process group, so that signals reach all that it starts.
  run_stage "$name" >>"$out/$log.log" 2>&1 </dev/null &
  job=$!
  stop_after "$limit" "$job" >/dev/null 2>&1 &
  watchdog=$!
  set +m
  trap 'kill -- "-$job" "-$watchdog"; exit 130' INT TERM
  wait "$job" 2>/dev/null
  status=$?
  case $name:$status in
    *:0) result=ok ;;
    gpudirect:$unavailable) result="unavailable: summary.txt says why" ;;
    *) result="FAILED: status $status" ;;
  esac
  if [ -e "$work/late" ]; then
    result="FAILED: over $limit s"
    wait "$watchdog"
  fi
  kill -- "-$watchdog" 2>/dev/null
  [[ $result != FAILED* ]] || failed=1
  conclude "$result"
  if [ -e "$work/figures" ]; then tee -a "$out/summary.txt" <"$work/figures"; fi
done
exit $failed
