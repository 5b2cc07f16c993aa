"""Files of `tf.train.Example` records: ArrayRecord and TFRecord."""
