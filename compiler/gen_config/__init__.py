"""`llmc gen_config`: the config, tokenizer and chat template of a converted model."""
