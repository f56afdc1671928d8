name: anygpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.*=cpu*
  - numpy
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - pip
  - scikit-build-core
  - spirv-headers
  - libvulkan-headers
  - libvulkan-loader
  - vulkan-validation-layers
  - mesa-lavapipe
  - gtest
  - pytest
  - scikit-learn
  - tqdm
  - clang-tools=22
  - clangxx=22
  - ruff
  - mypy
