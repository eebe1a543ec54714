#!/bin/sh
# Installs the last commit as a stranger would: test_install.sh FOLDER [ROUTE ...]
#
#   wheel, sdist, git   An isolated build, into a new environment. All three by default.
#   torch==X.Y.Z        --no-build-isolation, beside that PyTorch.
#
# Each route runs `foothill demo`, uninstalls, and looks for what is left. FOLDER keeps the
# environments, one for each route. With ccache, the first three routes share one compilation.
set -eu
[ $# -gt 0 ] || { sed -n '2,8s/^# \{0,1\}//p' "$0" >&2; exit 2; }
checkout=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
cd "$1"
shift
[ $# -gt 0 ] || set -- wheel sdist git
work=$PWD
python=${PYTHON:-python3}

if command -v ccache >/dev/null; then
  export SKBUILD_BUILD_DIR=build/extension
  export CMAKE_CXX_COMPILER_LAUNCHER="$checkout/tools/ccache_for_pip.sh"
fi

new_clone() {
  rm -rf source
  git clone --quiet "$checkout" source
}

# Builds what a release would upload, by `python -m build $1`.
package() {
  [ -d packager ] || { "$python" -m venv packager && packager/bin/pip install --quiet build; }
  rm -rf dist
  packager/bin/python -m build "$1" --outdir dist source >package.log 2>&1 ||
    { cat package.log; exit 1; }
}

for route; do
  echo "== $route"
  environment=$work/$(echo "$route" | tr -d =)
  install() { "$environment/bin/pip" install --quiet --no-compile "$@"; }
  new_clone
  case $route in
    wheel | sdist | git) "$python" -m venv --clear "$environment" ;;
    torch==*) "$python" -m venv "$environment" ;; # Kept, because a CUDA build is several GB.
    *) echo "A route must be wheel, sdist, git or torch==X.Y.Z, but got $route" >&2; exit 2 ;;
  esac
  case $route in
    wheel | sdist) package "--$route"; install dist/* ;;
    git) install "git+file://$work/source" ;;
    *)
      install "$route" "scikit-build-core>=1.2" cmake ninja
      PATH=$environment/bin:$PATH install --no-build-isolation ./source
      ;;
  esac
  rm -rf source home
  mkdir home

  (cd home && HOME=$PWD "$environment/bin/foothill" demo)
  case $route in
    torch==*) "$environment/bin/pip" list --format=freeze | grep -i "^$route" ;;
  esac

  "$environment/bin/pip" uninstall --quiet --yes foothill
  left=$(find "$environment" -mindepth 1 \( -iname '*foothill*' -o -iname '*torch_npu*' \) -prune
         find home -mindepth 1 -prune)
  [ -z "$left" ] || { printf 'Uninstalling left:\n%s\n' "$left" >&2; exit 1; }
  "$environment/bin/python" -c 'import torch; assert not hasattr(torch, "npu")'
done
echo "Installed, ran and removed: $*"
