#!/usr/bin/env bash
# Runs the extension's tests under ASan with UBSan, and under TSan, side by side.
#
#   scripts/sanitize.sh [address] [thread]
#
# The builds go to build/sanitize, so the extension in offload/ is left alone.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-${VENV:-.venv}/bin/python}
tests=(tests/storage/test_native.py tests/storage/test_cuda_orderings.py tests/sanitizers
  tests/storage/test_cuda.py::test_a_stream_that_waits_for_the_program_is_no_deadlock)

# An interpreter that frees little at exit would drown LeakSanitizer. scripts/soak.py looks for leaks.
# CUDA maps memory where ASan would guard its shadow.
export ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS="halt_on_error=1:suppressions='$PWD/tests/sanitizers/tsan.supp'"
# OpenMP's own synchronisation is invisible to TSan.
export OMP_NUM_THREADS=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

includes=$("$python" -m pybind11 --includes)

check() {
  local sanitizers=$1 runtime=$2 extension=$3
  # One translation unit, so that the standard headers are parsed once.
  printf '#include "%s"\n' csrc/*.cpp csrc/*/*.cpp |
    g++ -std=c++17 -O0 -g1 -shared -fPIC -pthread -fvisibility=hidden -I. -Icsrc $includes \
      -fsanitize="$sanitizers" -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -x c++ - -ldl -o "$extension"

  local harness
  harness=$("$python" -m tests.sanitizers.preloads "$sanitizers")
  # The runtime must come first, and must find the C++ library to intercept `throw`.
  local preload="$(g++ -print-file-name="$runtime"):$harness:$(g++ -print-file-name=libstdc++.so)"
  # Older runtimes crash at start-up where addresses are randomised widely.
  local fixed_addresses=(setarch -R)
  setarch -R true 2>/dev/null || fixed_addresses=()
  # Reports go straight to the descriptor, and the process may then die: pytest must not hold them back.
  "${fixed_addresses[@]}" env LD_PRELOAD="$preload" "$python" -m tests.sanitizers "$extension" \
    -q --capture=sys -p no:cacheprovider -p pytest_timeout "${tests[@]}"
}

[ $# -gt 0 ] || set -- address thread
mkdir -p build/sanitize
declare -A jobs
for name; do
  case $name in
    address) arguments=(address,undefined libasan.so) ;;
    thread) arguments=(thread libtsan.so) ;;
    *) echo "usage: $0 [address] [thread]" >&2 && exit 2 ;;
  esac
  check "${arguments[@]}" "$PWD/build/sanitize/$name.so" >"build/sanitize/$name.log" 2>&1 &
  jobs[$name]=$!
done

status=0
for name; do
  wait "${jobs[$name]}" || status=1
  echo "== $name"
  cat "build/sanitize/$name.log"
done
exit $status
