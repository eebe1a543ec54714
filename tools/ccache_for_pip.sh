#!/bin/bash
# A compiler launcher for builds in SOURCE/build/extension. pip gives the source and PyTorch random
# paths, which would make ccache miss. This gives them the relative paths that `make build` has.
set -eu
source=$(cd ../.. && pwd)
words=()
for word; do
  if [[ $word =~ ^/.*(/lib/python[^/]*/site-packages)/torch(/include.*)$ ]]; then
    packages=$source/.venv${BASH_REMATCH[1]}
    mkdir -p "$packages"
    # Another job may make the link first.
    ln -sT "${word%"${BASH_REMATCH[2]}"}" "$packages/torch" 2>/dev/null || [ -e "$packages/torch" ]
    word=$packages/torch${BASH_REMATCH[2]}
  fi
  words+=("$word")
done
export CCACHE_BASEDIR=$source CCACHE_NOHASHDIR=1
export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
exec ccache "${words[@]}"
