#!/usr/bin/env bash
# Cross-compiles the extension's C++ for 64-bit ARM, and tests its CRC32C instructions under emulation.
# On Debian it needs g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."

compile=(aarch64-linux-gnu-g++ -std=c++17 -O2 -Wall -Wextra -Werror -Icsrc)
mkdir -p build/arm
# The files that need Python's headers are left out.
printf '#include "%s"\n' csrc/{io,cuda,memory}/*.cpp | "${compile[@]}" -I. -fsyntax-only -x c++ -
"${compile[@]}" -static csrc/io/checksum.cpp tests/storage/checksum_check.cpp -o build/arm/checksum_check
qemu-aarch64 build/arm/checksum_check
