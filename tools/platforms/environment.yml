# One clang compiles for every system.
name: anygpu-platforms
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - clang=22.1.0
  - lld=22.1.0
  - llvm-tools=22.1.0
  - cmake
  - ninja
  - spirv-headers
  - libvulkan-headers
  - mesa-lavapipe
