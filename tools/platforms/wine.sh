#!/usr/bin/env bash
# Runs a Windows program on lavapipe, in a Wine of its own that ends with it: wine.sh FOLDER PROGRAM.exe ARGUMENT...
set -euo pipefail
WINEPREFIX=$(realpath "$1")
VK_ICD_FILENAMES=$(echo "$(dirname "$WINEPREFIX")"/tools/share/vulkan/icd.d/lvp_icd*.json)
shift
export WINEPREFIX VK_ICD_FILENAMES WINEARCH=win64 WINEDEBUG=-all
# Wine 8 lacks some of what Python asks of WMI, NumPy of the C library, and OpenMP of NUMA.
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe,wbemprox=;ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1=n,b"
export KMP_AFFINITY=disabled
trap 'wineserver --kill || true' EXIT

if [[ ! -d $WINEPREFIX ]]; then
  wine winecfg -v win10
  wineserver --wait
fi
# Wine's Vulkan needs an X server even to compute, and its Python needs pipes for standard streams.
xvfb-run --auto-servernum --server-args='-nolisten tcp' wine "$@" < /dev/null 2>&1 | cat
