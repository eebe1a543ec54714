#!/bin/sh
# Installs the last commit as a stranger would: test_install.sh FOLDER [ROUTE ...]
#
#   wheel, sdist, git   An isolated build, into a new environment. All three by default.
#   torch==X.Y.Z        --no-build-isolation, beside that PyTorch.
#   FILE.whl            A wheel from build_wheel.py, into a new environment.
#
# Each route runs `foothill demo` with no compiler on PATH, counts the OpenMP runtimes, uninstalls,
# and looks for what is left. FOLDER keeps the environments, one for each route. With ccache, the
# first three routes share one compilation.
set -eu
[ $# -gt 0 ] || { sed -n '2,10s/^# \{0,1\}//p' "$0" >&2; exit 2; }
checkout=$(cd "$(dirname "$0")/.." && pwd)
start=$PWD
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
  environment=$work/$(basename "$route" .whl | tr -d =)
  install() { "$environment/bin/pip" install --quiet --no-compile "$@"; }
  case $route in
    wheel | sdist | git | *.whl) "$python" -m venv --clear "$environment" ;;
    torch==*) "$python" -m venv "$environment" ;; # Kept, because a CUDA build is several GB.
    *) echo "A route must be wheel, sdist, git, torch==X.Y.Z or a .whl, but got $route" >&2; exit 2 ;;
  esac
  case $route in
    wheel | sdist) new_clone; package "--$route"; install dist/* ;;
    git) new_clone; install "git+file://$work/source" ;;
    *.whl) (cd "$start" && install "$route") ;;
    *)
      new_clone
      install "$route" "scikit-build-core>=1.2" cmake ninja
      PATH=$environment/bin:$PATH install --no-build-isolation ./source
      ;;
  esac
  rm -rf source home
  mkdir home

  (cd home && HOME=$PWD PATH=$environment/bin foothill demo)
  runtimes=$("$environment/bin/python" -c 'import torch_npu; print(open("/proc/self/maps").read())' |
    grep -oE '/[^ ]*/lib[gi]?omp[^/]*$' | sort -u)
  [ "$(echo "$runtimes" | wc -w)" = 1 ] ||
    { printf 'Expected one OpenMP runtime, but got:\n%s\n' "$runtimes" >&2; exit 1; }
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
