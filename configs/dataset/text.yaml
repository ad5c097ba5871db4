# A text file with one sample on each line.
_target_: hookrun.data.text.open_text
path: null
max_length: null  # cut each sample to this many tokens
