#!/usr/bin/env bash
# Unpacks packages of Debian unstable into a folder, with all that they need: unpack_debian.sh FOLDER ARCHITECTURE PACKAGE...
# FOLDER/apt/apt.conf then configures the apt that fetched them, which also knows the sources of Debian 13.
set -euo pipefail
mkdir -p "$1"
root=$(realpath "$1") architecture=$2
work=$root/apt
shift 2

# shellcheck source=/dev/null
source /etc/os-release
if [[ -z ${DEBIAN_MIRROR:-} && $ID == debian ]]; then
  # shellcheck disable=SC2016
  DEBIAN_MIRROR=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)
fi
: "${DEBIAN_MIRROR:?apt names no Debian mirror, so set this to the address of one}"

# An apt of its own, which believes that nothing is installed.
mkdir -p "$work"/{lists/partial,archives/partial,none}
cd "$work"
touch status
key='[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
printf '%s\n' "deb $key $DEBIAN_MIRROR sid main" "deb-src $key $DEBIAN_MIRROR trixie main" > sources.list
cat > apt.conf << END
Dir::Etc { sourcelist "$work/sources.list"; sourceparts "$work/none"; preferencesparts "$work/none"; };
Dir::State { lists "$work/lists"; status "$work/status"; };
Dir::Cache "$work";
#clear APT::Architectures;
APT { Architecture "$architecture"; Architectures { "$architecture"; }; Sandbox::User "$(id -un)"; };
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
END
apt-get -qq -c apt.conf update
apt-get -qq -c apt.conf install --download-only --no-install-recommends "$@"
for package in archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm archives/*.deb
