# Builds and checks the wheels and the npm package. For a tag, it also publishes them: both registries must
# list this workflow, with the environment `release`, as a trusted publisher.
name: Release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash -el {0}

jobs:
  wheel:
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2022, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Fetch the headers of Vulkan and SPIR-V
        run: micromamba create --yes --prefix ./build/vulkan --channel conda-forge libvulkan-headers spirv-headers
      - name: Fetch MoltenVK
        if: runner.os == 'macOS'
        working-directory: build
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release download v1.4.2 --repo KhronosGroup/MoltenVK --pattern MoltenVK-macos.tar
          echo "f95765a6229cb7b915990a2890ce12ebe36a730b021545d3d52ae69ce4c4024e  MoltenVK-macos.tar" | shasum --algorithm 256 --check
          tar -xf MoltenVK-macos.tar
      - uses: pypa/cibuildwheel@v4.4.0
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

  check:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2022, macos-15]
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: anygpu
          create-args: python=3.13 pip
      - name: Install the wheel, which must keep this PyTorch
        run: |
          pip install --no-cache-dir "torch==${{ matrix.torch }}.*"
          pip install dist/*.whl
          pip show torch | grep "^Version: ${{ matrix.torch }}\."
      # The runner's virtual GPU may be too weak to use, and then `info` fails.
      - name: Load the wheel's MoltenVK
        if: runner.os == 'macOS'
        run: |
          DYLD_PRINT_LIBRARIES=1 python -m torch_anygpu info 2> libraries.txt || true
          grep torch_anygpu/libMoltenVK.dylib libraries.txt
      - run: .github/check.sh

  npm:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make npm
      - uses: actions/upload-artifact@v4
        with:
          name: npm
          path: build/npm/anygpu.tgz

  publish:
    if: github.ref_type == 'tag'
    needs: [check, npm]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: wheel-*
          merge-multiple: true
          path: dist
      - uses: actions/download-artifact@v4
        with:
          name: npm
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - name: Compare the tag with both packages' versions
        run: |
          ls dist/torch_anygpu-"${GITHUB_REF_NAME#v}"-*.whl
          test "v$(tar -xOf anygpu.tgz package/package.json | jq --raw-output .version)" = "$GITHUB_REF_NAME"
      - uses: pypa/gh-action-pypi-publish@release/v1
      - run: npm publish --provenance=false ./anygpu.tgz
