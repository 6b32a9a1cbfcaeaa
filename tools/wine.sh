#!/usr/bin/env bash
# Runs the pack on Windows Python under Wine, installed in the home of a user whose name is outside the code page.
#
#   tools/wine.sh DIRECTORY [tests [PYTEST ARGUMENTS] | demo | video [FILE] | comfyui | kernels | python ARGUMENTS]
#
# DIRECTORY keeps Wine and Python between runs. With no step named, it runs the first five. It needs Debian's wine,
# wine64 and binutils-mingw-w64-x86-64, micromamba, and an earlier `python run.py test`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
work=$(cd "$1" && pwd)
shift

export USER='照片 José' LANG=C.UTF-8 WINEPREFIX="$work/prefix" WINEDEBUG=-all KMP_AFFINITY=disabled
export WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1,vcomp140=n,b;mscoree,mshtml,winedbg.exe='
# Linux lets a process use AMX only if it asks, which Windows builds do not.
export ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16
export WINEPATH="Z:$work/python;Z:$work/python/Library/bin"
comfyui=${COMFYUI_DIR:-$root/.venv/ComfyUI}
home="$WINEPREFIX/drive_c/users/$USER"
pack="$home/ComfyUI-Splatent"

install() {
  CONDA_OVERRIDE_WIN=10 micromamba create -q -y -p "$work/python" --platform win-64 -c conda-forge python=3.12
  # Python can do without these two, which call functions that Wine 8 lacks.
  rm "$work/python/DLLs/_wmi.pyd"
  echo 'import _winapi; del _winapi.CopyFile2' >"$work/python/Lib/sitecustomize.py"
  wine winecfg -v win10
  # Wheels that are written in Rust need a function that Wine 8 has only under an older name.
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$work/forward.def"
  x86_64-w64-mingw32-ld --shared --entry 0 "$work/forward.def" -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  grep -v '^comfyui-workflow-templates' "$comfyui/requirements.txt" >"$work/comfyui.txt"
  "$root/.uv/bin/uv" pip install --quiet --target "$work/python/Lib/site-packages" --python-platform x86_64-pc-windows-msvc \
    --python-version 3.12 --only-binary :all: --constraint <(echo "torch<2.15") \
    -r "$root/pyproject.toml" -r "$work/comfyui.txt" pytest psutil pillow-heif accelerate peft matplotlib 'torchmetrics[image]'
  touch "$work/installed"
}

# Wine's console needs pipes.
python() { (cd "$pack" && wine "$work/python/python.exe" "$@" </dev/null 2>&1 | cat); }

tests() {
  python -m pytest -q -p no:cacheprovider -m "not comfyui" "$@"
}

demo() { python -m splatent_core demo --out ../démo; }

video() {
  cp "${1:-$home/démo/flythrough.mp4}" "$home/散步.mp4"
  python -m splatent_core fit ../散步.mp4 --out ../散步.safetensors --preset fast --vae none
  python -m splatent_core render ../散步.safetensors --motion through --frames 24 --vae none --out ../飞行
  echo "Look at $home/飞行/through.mp4"
}

comfyui() { COMFYUI_DIR="Z:$comfyui" python tools/quick_start.py; }

# This Python has no CUDA toolkit and no compiler.
kernels() { python tools/compile_kernels.py 89 ../noyaux && python -m pytest -q -p no:cacheprovider tests/raster/test_operations.py -k "not compile"; }

[ -e "$work/installed" ] || install
mkdir -p "$pack"
echo "import os, sys; sys.path.append(os.path.expanduser('~/ComfyUI-Splatent'))" >"$work/python/Lib/site-packages/pack.pth"
git -C "$root" ls-files -z --cached --others --exclude-standard | tar -c -C "$root" --null --ignore-failed-read -T - | tar -x -C "$pack"
# Models come from this machine's own cache of the hub.
export HF_HUB_CACHE="Z:${HF_HUB_CACHE:-$HOME/.cache/huggingface/hub}" HF_HUB_OFFLINE=1
if [ $# -gt 0 ]; then "$@"; else tests && demo && video && comfyui && kernels; fi
