#!/bin/sh
# .gpu-kit/run [bench] [serve] [tests] [--logs FOLDER] [--tiny]
# Checks the checkout that holds the kit. It installs nothing: the packages are unpacked in the user's cache.
set -eu
python=${PYTHON:-python3}
kit=$(cd "$(dirname "$0")" && pwd)
root=$(dirname "$kit")
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12) and "The kit needs Python 3.12: name one in PYTHON.")'

packages=${XDG_CACHE_HOME:-$HOME/.cache}/formwork/gpu-kit-$(cksum < "$kit/packages.tar.xz" | cut -d ' ' -f 1)
if [ ! -d "$packages" ]; then
    "$python" -m tarfile --filter data --extract "$kit/packages.tar.xz" "$packages.$$"
    mv "$packages.$$" "$packages"
fi
PYTHONPATH=$root/src:$root:$packages exec "$python" -P -m benchmarks.gpu.stages "$@"
