#!/usr/bin/env bash
# `make check-arm`: build for Linux on Arm in a copy of the checkout, and run tests there under qemu.
# Usage: arm.sh PYTHON FOLDER [PYTEST ARGUMENTS]
set -euo pipefail
python=$1
mkdir -p "$2/tree"
folder=$(cd "$2" && pwd)
shift 2

for program in aarch64-linux-gnu-g++ qemu-aarch64 micromamba; do
    command -v $program >/dev/null && continue
    echo "$program is missing. This needs micromamba, g++-aarch64-linux-gnu and qemu-user." >&2
    exit 1
done

if [ ! -d "$folder/python" ]; then
    micromamba create --yes --quiet --channel conda-forge --platform linux-aarch64 \
        --prefix "$folder/python" python=3.11
fi
read -ra requirements < <(cd buildlib && "$python" -c 'import target; print(*target.run_requirements())')
if [ ! -d "$folder/site/mlx" ]; then
    "$python" -m pip install --quiet --target "$folder/site" --python-version 3.11 \
        --only-binary :all: --platform=manylinux{_2_35,_2_28,2014}_aarch64 \
        "${requirements[@]}" pytest hypothesis 'tokenizers<1' jinja2
fi

rm -rf "$folder/tree/"{pymlxc,tests,vendor}
cp -R pymlxc vendor buildlib tests build_ffi.py pyproject.toml "$folder/tree"
cd "$folder/tree"
CXX=aarch64-linux-gnu-g++ "$python" - "$folder" <<'PYTHON'
import platform, sys, sysconfig
import build_ffi

platform.machine = lambda: "aarch64"
sysconfig.get_path = lambda _: f"{sys.argv[1]}/python/include/python3.11"
sys.path.insert(0, f"{sys.argv[1]}/site")
build_ffi.build(build_ffi.ROOT / "pymlxc/core", build_ffi.ROOT / "build")
PYTHON

# This script becomes sys.executable, so that the tests' own subprocesses run under qemu too.
emulated=$folder/python/bin/emulated
cat >"$emulated" <<SCRIPT
#!/bin/sh
export PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$folder/tree:$folder/site"
exec $(command -v qemu-aarch64) -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "\$0" "$folder/python/bin/python3.11" "\$@"
SCRIPT
chmod +x "$emulated"
"$emulated" -m pytest -q "$@"
