name: anygpu-web
channels:
  - conda-forge
  - nodefaults
dependencies:
  - emscripten=4.0.9
