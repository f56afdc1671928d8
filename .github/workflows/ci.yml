name: CI
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-latest
    container: debian:12
    steps:
      - run: apt-get update && apt-get install --yes git make curl bzip2
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  install:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: anygpu
          create-args: python=3.13 pip cmake ninja spirv-headers libvulkan-headers libvulkan-loader mesa-lavapipe
      - name: Build
        run: |
          pip install "torch==2.14.*"
          CMAKE_PREFIX_PATH="$CONDA_PREFIX${LIBRARY:-}" pip install .
        env:
          LIBRARY: ${{ runner.os == 'Windows' && '/Library' || '' }}
      - name: Check the software driver against the CPU
        run: |
          export VK_DRIVER_FILES="$(find "$CONDA_PREFIX" -name 'lvp_icd*.json' | head -n 1)"
          export DYLD_FALLBACK_LIBRARY_PATH="$CONDA_PREFIX/lib"
          python -m torch_anygpu info
          python -m torch_anygpu check --device anygpu
