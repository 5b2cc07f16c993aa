"""Small files of each sort, and configs that name them."""

import shutil

import h5py
import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import documents, h5, megatron


@pytest.fixture
def load(tmp_path):
    """Loads a config from its text."""
    h5(tmp_path / "a.h5", np.arange(900) % 11)
    h5(tmp_path / "b.h5", np.arange(900) + 1000)
    h5(tmp_path / "c.h5", np.arange(800) % 11)
    h5(tmp_path / "one.h5", [7])

    def run(text):
        (tmp_path / "run.yaml").write_text(text)
        return jd.load_config(tmp_path / "run.yaml")

    return run


@pytest.fixture(scope="module")
def load_source(tmp_path_factory):
    """Loads a config with one source, "web", and perhaps one evaluation set, "held"."""
    folder = tmp_path_factory.mktemp("keys")
    np.save(folder / "a.npy", np.arange(4001) % 97)
    np.save(folder / "b.npy", np.arange(3001) % 89)
    shutil.copy(folder / "a.npy", folder / "copy.npy")
    with h5py.File(folder / "both.h5", "w") as file:
        file["train"], file["valid"] = np.arange(900), np.arange(90) + 1000
    megatron(folder / "books", [[each] for each in documents([9] * 100)])
    jd.write(jd.Windows(jd.Corpus(folder / "a.npy"), 8), folder / "rows", "hdf5")
    records = [{"prompt": f"{i}?", "chosen": "yes", "rejected": "no"} for i in range(40)]
    jd.prepare(records, folder / "answers", "bytes", task="preference")
    pages = [{"text": f"Page {i}.", "n": i} if i != 3 else {} for i in range(30)]
    jd.prepare(pages, folder / "pages", "bytes", keep="n", skip_bad=True)
    jd.prepare([{"text": "some letters"}], folder / "letters", "characters", eos="none")
    (folder / "first.txt").write_text("0\n1\n2\n")

    def run(source, top="length: 4", evaluation=None):
        text = f"batch_size: 4\n{top}\nsources:\n  web: {{{source}}}\n"
        text += f"evals:\n  held: {{{evaluation}}}\n" if evaluation else ""
        (folder / "run.yaml").write_text(text)
        return jd.load_config(folder / "run.yaml")

    return run
