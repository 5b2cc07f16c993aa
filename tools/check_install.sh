#!/usr/bin/env bash
# Installs the committed tree outside the checkout, from a wheel and from its git URL, and runs the
# README's first example with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' "$root/README.md" > example.py
python3 -m venv env
env/bin/pip wheel -q --no-deps "$root"
for source in ./*.whl "git+file://$root"; do
    env/bin/pip install -q "$source"
    env/bin/python example.py
    env/bin/jaxlm-data info web.h5
    env/bin/pip uninstall -q -y jaxlm-data
done
