# What Mesa's build asks for, though only its Intel DRM shim is built.
name: anygpu-mesa
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - meson
  - mako
  - pyyaml
  - packaging
  - bison
  - flex
  - pkg-config
  - libdrm
  - expat
  - zlib
