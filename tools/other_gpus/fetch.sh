#!/usr/bin/env bash
# Unpacks Mesa's Vulkan drivers and fake kernel devices from Debian unstable into a new folder: fetch.sh FOLDER
set -euo pipefail
mkdir "$1"
root=$(realpath "$1")
work=$root/work

source /etc/os-release
if [[ -z ${DEBIAN_MIRROR:-} && $ID == debian ]]; then
  DEBIAN_MIRROR=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)
fi
: "${DEBIAN_MIRROR:?apt names no Debian mirror, so set this to the address of one}"

# An apt of its own, which believes that nothing is installed, and so brings every library that the drivers need.
mkdir -p "$work"/{lists/partial,archives/partial,none}
cd "$work"
touch status
key='[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
printf '%s\n' "deb $key $DEBIAN_MIRROR sid main" "deb-src $key $DEBIAN_MIRROR trixie main" > sources.list
cat > apt.conf << END
Dir::Etc { sourcelist "$work/sources.list"; sourceparts "$work/none"; preferencesparts "$work/none"; };
Dir::State { lists "$work/lists"; status "$work/status"; };
Dir::Cache "$work";
APT::Sandbox::User "$(id -un)";
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
END
apt-get -qq -c apt.conf update
apt-get -qq -c apt.conf install --download-only --no-install-recommends mesa-vulkan-drivers mesa-drm-shim
for package in archives/*.deb; do dpkg-deb --extract "$package" "$root"; done

# Debian does not ship Intel's shim. That of an older Mesa serves the newer driver.
apt-get -qq -c apt.conf source --download-only --tar-only mesa/trixie
mkdir mesa
tar --extract --file mesa_*.orig.tar.xz --directory mesa --strip-components 1
shim=src/intel/tools/libintel_noop_drm_shim.so
CC=gcc CXX=g++ meson setup out mesa -Dtools=drm-shim,intel -Dgallium-drivers= -Dvulkan-drivers= -Dplatforms= \
  -Dllvm=disabled -Dglx=disabled -Degl=disabled -Dopengl=false -Dbuildtype=plain -Db_ndebug=true
ninja -C out $shim
cp out/$shim "$root/usr/lib/x86_64-linux-gnu"
rm -rf "$work"
