#!/usr/bin/env bash
# Compares the installed package with the CPU on one of GitHub's runners. They have no GPU, so this installs lavapipe.
set -euo pipefail

if [[ $RUNNER_OS == Linux ]]; then
  sudo apt-get update -qq
  sudo apt-get install -qq libvulkan1 mesa-vulkan-drivers
else
  micromamba install --yes --channel conda-forge libvulkan-loader mesa-lavapipe
  driver=$(find "$CONDA_PREFIX" -name 'lvp_icd*.json' -print -quit)
  if [[ $RUNNER_OS == Windows ]]; then
    # The runner is elevated, and there the loader ignores VK_DRIVER_FILES.
    MSYS_NO_PATHCONV=1 reg add 'HKLM\SOFTWARE\Khronos\Vulkan\Drivers' /v "$(cygpath --windows "$driver")" /t REG_DWORD /d 0 /f
  else
    export VK_DRIVER_FILES=$driver DYLD_FALLBACK_LIBRARY_PATH=$CONDA_PREFIX/lib
  fi
fi

python -m torch_anygpu info
python -m torch_anygpu check --device anygpu
