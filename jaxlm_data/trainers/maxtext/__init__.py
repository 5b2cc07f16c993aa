"""MaxText's own trainer, fed with our batches."""

from jaxlm_data.trainers.maxtext.launch import train

__all__ = ["train"]
