#!/usr/bin/env bash
# Unpacks Mesa's Vulkan drivers and fake kernel devices from Debian unstable into a new folder: fetch.sh FOLDER
set -euo pipefail
mkdir "$1"
root=$(realpath "$1")
"$(dirname "$0")/../unpack_debian.sh" "$root" amd64 mesa-vulkan-drivers mesa-drm-shim

# Debian does not ship Intel's shim. That of an older Mesa serves the newer driver.
cd "$root/apt"
apt-get -qq -c apt.conf source --download-only --tar-only mesa/trixie
mkdir mesa
tar --extract --file mesa_*.orig.tar.xz --directory mesa --strip-components 1
shim=src/intel/tools/libintel_noop_drm_shim.so
CC=gcc CXX=g++ meson setup out mesa -Dtools=drm-shim,intel -Dgallium-drivers= -Dvulkan-drivers= -Dplatforms= \
  -Dllvm=disabled -Dglx=disabled -Degl=disabled -Dopengl=false -Dbuildtype=plain -Db_ndebug=true
ninja -C out $shim
cp out/$shim "$root/usr/lib/x86_64-linux-gnu"
rm -rf "$root/apt"
