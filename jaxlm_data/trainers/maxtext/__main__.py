"""`python -m jaxlm_data.trainers.maxtext`."""

import sys

from jaxlm_data.trainers.maxtext.command import main

if __name__ == "__main__":
    sys.exit(main())
