"""The parts of `compare_release.py`.

In the tool's own process, `corpora`, `samples` and `texts` write the inputs, `sides` starts the two
workers, and `report` compares their records. All the rest runs in `worker`, under each side's
interpreter, and so may use only the public names of jaxlm_data and nothing from `tests`.
"""
