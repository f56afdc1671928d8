# An old compiler and C library, so that the wheel runs on Debian 12, Ubuntu 22.04 and later.
name: anygpu-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - gxx=12
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - pip
  - scikit-build-core>=1
  - spirv-headers
  - libvulkan-headers
  - pip:
      - auditwheel
      - patchelf
