# TOOLS PYTHON NODE: runs the agent's setup.sh so that pip and npm install into $SETUP_DIR, and what they put
# in its bin starts with no interpreter on PATH. NODE may be empty.
set -eu
tools=$1 python=$2 node=$3 bin=$SETUP_DIR/bin

launcher() { rm -f "$1" && printf '#!/bin/sh\n%s "$@"\n' "$2" >"$1" && chmod 755 "$1"; }
quoted() { printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }

"$python" -m venv --without-pip "$SETUP_DIR"
case $python in
/.kbench/runtimes/*) # It starts through its own loader, so no link can stand for it. Python unsets the variable.
    for file in "$bin"/python*; do launcher "$file" "__PYVENV_LAUNCHER__=$bin/python3 exec $python"; done ;;
esac
set -- "$SETUP_DIR"/lib/python3*/site-packages
lent_pip=$1/kbench-pip.pth
echo "$tools/pip" >"$lent_pip"
mkdir -p "$tools/bin"
for name in pip pip3; do launcher "$tools/bin/$name" "exec $(quoted "$bin/python3") -m pip"; done
if [ "$node" ]; then
    launcher "$tools/bin/node" "exec $(quoted "$node")"
    [ ! -d "$tools/npm" ] || for name in npm npx; do
        launcher "$tools/bin/$name" "exec $(quoted "$node") $tools/npm/bin/$name-cli.js"
    done
fi

cd "$SETUP_DIR/src"
PATH=$bin:$tools/bin:$PATH VIRTUAL_ENV=$SETUP_DIR npm_config_prefix=$SETUP_DIR bash -e -o pipefail "$tools/setup.sh"

rm -f "$lent_pip"
[ -z "$node" ] || [ -e "$bin/node" ] || cp "$tools/bin/node" "$bin/node"
for link in "$bin"/*; do
    [ -L "$link" ] && [ -f "$link" ] || continue
    first=$(head -c 200 "$link" | head -n 1 | tr -d '\0\r')
    case $first in
    '#!'*env*' node' | '#!'*env*' node '*)
        launcher "$link" "exec $(quoted "$bin/node")${first#* node} $(quoted "$(readlink -f "$link")")" ;;
    esac
done
