#!/bin/sh
# unpack_debian.sh FOLDER PACKAGE...
# Unpacks Debian's packages, and whatever they need that the machine lacks, into FOLDER/usr. It needs
# no root, and does nothing if that folder exists.
set -eu
[ ! -d "$1/usr" ] || exit 0
folder=$1
shift
command -v apt-get >/dev/null || { echo "Install these, or their equivalents: $*" >&2; exit 1; }
echo "Unpacking $* into $folder."

rm -rf "$folder/apt"
mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
cd "$folder/apt"
# The machine's own package lists may be missing or stale, and only root can refresh them.
private_apt() {
  apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o Debug::NoLocking=true \
    -o APT::Sandbox::User="$(id -un)" "$@"
}
private_apt update
private_apt install --download-only --reinstall --no-install-recommends "$@"
for package in archives/*.deb; do dpkg -x "$package" unpacked; done
mv unpacked/usr ..
cd ..
rm -r apt
