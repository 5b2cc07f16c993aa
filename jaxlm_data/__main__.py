import sys

from jaxlm_data.cli import console

if __name__ == "__main__":
    sys.exit(console())
