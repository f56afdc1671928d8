# Finds the PyTorch in TORCH_ROOT, and sets TORCH_MINOR_VERSION. Torch's own CMake package would need the CUDA
# toolkit for CUDA builds of PyTorch.
find_path(TORCH_INCLUDE torch/library.h HINTS ${TORCH_ROOT}/include REQUIRED NO_CACHE)
find_library(TORCH_CPU torch_cpu HINTS ${TORCH_ROOT}/lib REQUIRED NO_CACHE)
find_library(TORCH_C10 c10 HINTS ${TORCH_ROOT}/lib REQUIRED NO_CACHE)
file(STRINGS ${TORCH_INCLUDE}/torch/headeronly/version.h TORCH_MINOR_VERSION REGEX "define TORCH_VERSION_M(AJ|IN)OR")
list(TRANSFORM TORCH_MINOR_VERSION REPLACE "[^0-9]" "")
list(JOIN TORCH_MINOR_VERSION . TORCH_MINOR_VERSION)
