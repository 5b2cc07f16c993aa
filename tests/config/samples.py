"""Parts of configs that several tests use. They name the files of conftest.py."""

NESTED = "sources: {en: {path: a.npy}, de: {path: b.npy}}"
WEIGHED = "sources: {a: {path: a.npy, weight: 1}, b: {path: b.npy, weight: 1}}"
ZIP = "sides: {a: {path: answers/chosen, rows: examples},"
ZIP += " b: {path: answers/rejected, rows: examples}}"
SIDES = "sides: {a: {path: a.npy}, b: {path: copy.npy}}"
MASKED = "path: a.npy, shuffle: false, targets: false, masked: {mask_id: 0, vocab_size: 9%s}"
MEGATRON = "megatron: {data_path: books, samples: [50, 9, 0], split: '9,1'%s}"
NESTED_RUN = """\
length: 4
batch_size: 4
steps: 50
sources:
  code: {path: a.h5, weight: 3}
  web:
    weight: 1
    sources: {de: {path: a.h5, weight: 1}, fr: {path: b.h5, weight: 1}}
"""
