# What checks the workflows. actionlint runs ShellCheck on their scripts.
name: anygpu-actionlint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - actionlint
  - shellcheck
