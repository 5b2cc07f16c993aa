#!/usr/bin/env bash
# Installs the committed tree outside the checkout, from a wheel, an sdist and its git URL, and runs
# the README's first example with each; and then in a clone's root, after `pip install .`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' "$root/README.md" > example.py
python3 -m venv env
git clone -q "$root" clone
env/bin/pip install -q build
env/bin/python -m build --outdir . clone > /dev/null
for source in ./*-abi3-*.whl ./*.tar.gz "git+file://$root"; do
    env/bin/pip install -q "$source"
    env/bin/jaxlm-data prepare clone/README.md --out data/readme --tokenizer bytes --overwrite
    env/bin/python example.py
    env/bin/pip uninstall -q -y jaxlm-data
done
cd clone
../env/bin/pip install -q .
../env/bin/jaxlm-data prepare README.md --out data/readme --tokenizer bytes
../env/bin/python - < ../example.py
