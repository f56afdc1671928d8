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
          create-args: python=3.13 pip cmake ninja spirv-headers libvulkan-headers
      - name: Build
        run: |
          pip install "torch==2.14.*"
          CMAKE_PREFIX_PATH="$CONDA_PREFIX${LIBRARY:-}" pip install .
        env:
          LIBRARY: ${{ runner.os == 'Windows' && '/Library' || '' }}
      - run: .github/check.sh
